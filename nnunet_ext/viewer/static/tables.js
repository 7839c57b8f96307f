// Tables of figures, and the words and numbers in them.

import { element } from "./elements.js";

export function heading(column) {
  return (
    column
      // summary.csv counts a class's objects in `<class>_lesions`.
      .replace(/^(?!dice_)(.+)_lesions$/, "$1_objects")
      .replaceAll("_", " ")
      .replace(" per mm2", " per mm²")
      .replace(/ um(2?)$/, " (µm$1)")
      .replace(/ mm(2?)$/, " (mm$1)")
      .replace("m2)", "m²)")
  );
}

export function spelt(value) {
  if (typeof value !== "number") return value ?? "";
  const isLong = Math.abs(value) >= 100 || Number.isInteger(value);
  return value.toLocaleString("en", isLong ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 });
}

// Fills `table` with rows of figures. `headingOf` makes the content of a column's heading.
export function fillTable(table, columns, rows, headingOf = heading) {
  const kinds = columns.map((column) => (rows.some((row) => typeof row[column] === "string") ? "text" : ""));
  const line = (tag, contentOf) =>
    element("tr", {}, ...columns.map((column, place) => element(tag, { className: kinds[place] }, contentOf(column))));
  const lines = rows.map((row) => line("td", (column) => element("span", {}, column === "id" ? row.id : spelt(row[column]))));
  table.replaceChildren(element("thead", {}, line("th", headingOf)), element("tbody", {}, ...lines));
  return table;
}

// A table that is sorted by its headings and whose rows can be chosen. Its rows are one stop for Tab.
export class List {
  #rows = [];

  // `onSort` gets the new order, and `onChoose` the row.
  constructor(table, onSort, onChoose) {
    Object.assign(this, { table, onSort, onChoose });
  }

  get #lines() {
    return [...(this.table.tBodies[0]?.rows ?? [])];
  }

  clear() {
    this.#rows = [];
    this.table.replaceChildren();
  }

  fill(columns, rows, order) {
    const focused = this.table.querySelector("th :focus")?.value;
    const sortButton = (column) => {
      const onclick = () => this.onSort({ column, descending: column === order.column && !order.descending });
      return element("button", { value: column, onclick }, heading(column));
    };
    this.#rows = rows;
    fillTable(this.table, columns, rows, sortButton);
    for (const button of this.table.querySelectorAll("th button")) {
      if (button.value === order.column) button.parentElement.ariaSort = order.descending ? "descending" : "ascending";
      if (button.value === focused) button.focus({ preventScroll: true });
    }
    this.#lines.forEach((line, place) => this.#prepare(line, rows[place], place));
    this.table.parentElement.scrollTop = 0;
  }

  // Marks the row for which `isChosen` holds, and gives its element.
  mark(isChosen) {
    const lines = this.#lines;
    const chosen = lines[this.#rows.findIndex(isChosen)];
    for (const line of lines) line.ariaCurrent = line === chosen ? "true" : null;
    if (chosen) this.#makeTabStop(chosen);
    return chosen;
  }

  #prepare(line, row, place) {
    line.tabIndex = place ? -1 : 0;
    line.title = row.warning || row.error || "";
    line.classList.toggle("doubtful", Boolean(line.title));
    line.addEventListener("click", () => this.onChoose(row));
    line.addEventListener("focus", () => this.#makeTabStop(line));
    line.addEventListener("keydown", (event) => this.#onKey(event, line, place));
  }

  #makeTabStop(stop) {
    for (const line of this.#lines) line.tabIndex = line === stop ? 0 : -1;
  }

  // Every other key is left to the browser.
  #onKey(event, line, place) {
    if (event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    const lines = this.#lines;
    const next = { ArrowUp: place - 1, ArrowDown: place + 1, Home: 0, End: lines.length - 1 }[event.key];
    if (next !== undefined) lines[next]?.focus();
    else if (event.key === "Enter") line.click();
    else return;
    event.preventDefault();
  }
}
