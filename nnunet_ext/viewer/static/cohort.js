// The table of slides, and the way between it and each slide.

import { ask, byId, fillTable, showProblem } from "./page.js";
import { showSlide } from "./slide.js";

addEventListener("unhandledrejection", (event) => showProblem(event.reason.message));

const cohort = await ask("cohort");
const first = ["slide", "patient", "flags"].filter((column) => cohort.columns.includes(column));
const columns = [...new Set([...first, ...cohort.columns])].filter((each) => !["warning", "path", "notice"].includes(each));
const linkTo = (row) => `#${encodeURIComponent(row.slide)}`;
// Tables of earlier releases have no state.
const isDone = (row) => (row.state ? row.state === "done" : !row.error);
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(order) {
  const isEmpty = (row) => row[order.column] === null || row[order.column] === "";
  cohort.rows.sort((one, other) => {
    if (isEmpty(one) || isEmpty(other)) return isEmpty(one) - isEmpty(other);
    const [a, b] = [one[order.column], other[order.column]];
    return (typeof a === "number" ? a - b : collator.compare(a, b)) * (order.descending ? -1 : 1);
  });
  fillTable(byId("slides"), columns, cohort.rows, order, sortBy, (row) => {
    if (isDone(row)) location.hash = linkTo(row);
  });
}

function follow() {
  const name = decodeURIComponent(location.hash.slice(1));
  showProblem(null);
  byId("cohort-page").hidden = Boolean(name);
  byId("slide-page").hidden = byId("neighbours").hidden = !name;
  byId("slide-name").textContent = name;
  document.title = name || cohort.title;
  const finished = cohort.rows.filter(isDone);
  const place = finished.findIndex((row) => row.slide === name);
  for (const [id, row] of [["previous", finished[place - 1]], ["next", finished[place + 1]]]) {
    if (row) byId(id).href = linkTo(row);
    else byId(id).removeAttribute("href");
  }
  showSlide(name);
}

byId("cohort-name").textContent = `${cohort.title}: all slides`;
addEventListener("hashchange", follow);
sortBy({ column: "slide", descending: false });
follow();
