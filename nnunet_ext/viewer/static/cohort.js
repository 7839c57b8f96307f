// The table of slides, and the links from one slide to the next in its order.

import { change, changeDetector, linkToSlide, orderAsText, readAddress, readOrder } from "./address.js";
import { byId } from "./elements.js";
import { List } from "./tables.js";

const FIRST_COLUMNS = ["slide", "patient", "flags"];
const UNLISTED_COLUMNS = ["warning", "path", "notice"];
const collator = new Intl.Collator("en", { numeric: true });

// Tables of earlier releases have no state.
const isDone = (row) => (row.state ? row.state === "done" : !row.error);

const list = new List(
  byId("slides"),
  (order) => change({ order: orderAsText(order) }),
  (row) => isDone(row) && location.assign(linkToSlide(row.slide)),
);

// Empty cells come last in either direction.
function comparing({ column, descending }) {
  const isEmpty = (value) => (value ?? "") === "";
  return ({ [column]: one }, { [column]: other }) => {
    if (isEmpty(one) || isEmpty(other)) return isEmpty(one) - isEmpty(other);
    return (typeof one === "number" ? one - other : collator.compare(one, other)) * (descending ? -1 : 1);
  };
}

function setLink(link, row) {
  if (row) link.href = linkToSlide(row.slide);
  else link.removeAttribute("href");
}

export class Cohort {
  #orderHasChanged = changeDetector();
  #lastSlide = null;

  constructor({ title, columns, rows }, version) {
    const first = FIRST_COLUMNS.filter((column) => columns.includes(column));
    this.columns = [...new Set([...first, ...columns])].filter((column) => !UNLISTED_COLUMNS.includes(column));
    Object.assign(this, { title, rows, version });
  }

  // What only the table knows of a slide: that its result is out of date, or that it could not be scored.
  warningsAbout(name) {
    const row = this.rows.find((candidate) => candidate.slide === name);
    if (!row) return ["This result is not in the table of slides."];
    if (isDone(row)) return row.error ? [row.error] : [];
    return [`This is an earlier result. The slide's state is "${row.state ?? "failed"}". ${row.error}`];
  }

  follow() {
    const [name, order] = [readAddress().get("slide"), readOrder("order", "slide")];
    const sorted = this.rows.toSorted(comparing(order));
    if (this.#orderHasChanged(order)) list.fill(this.columns, sorted, order);
    if (!name && this.#lastSlide) list.mark((row) => row.slide === this.#lastSlide)?.focus();
    this.#lastSlide = name;

    const finished = sorted.filter((row) => isDone(row) || row.slide === name);
    const place = finished.findIndex((row) => row.slide === name);
    setLink(byId("previous"), finished[place - 1]);
    setLink(byId("next"), finished[place + 1]);
  }
}
