// The list of a slide's objects, of which the server sends a page at a time.

import { change, changeDetector, jump, orderAsText, readAddress, readNumbers, readOrder } from "./address.js";
import { hiddenLabels } from "./classes.js";
import { byId } from "./elements.js";
import { problems } from "./messages.js";
import { placeAround } from "./picture.js";
import { Turns, about, ask } from "./server.js";
import { List, spelt } from "./tables.js";

const FIRST_COLUMNS = ["id", "class", "compartment", "area_um2", "long_axis_um", "probability", "circularity"];
const MIN_FIELD_PIXELS = 240;
const turns = new Turns();

// Objects are numbered anew when a slide is segmented again, so an address says which numbering it means.
export const objectKey = (slide, id) => `${id}.${slide.numbering}`;

function goTo(slide, { id, x, y, long_axis_um }) {
  const field = Math.max((2.2 * long_axis_um) / slide.mpp, MIN_FIELD_PIXELS);
  const at = placeAround(slide, x + slide.origin[0], y + slide.origin[1], field);
  jump({ object: objectKey(slide, id), region: null, at });
}

// Buttons at an end are not disabled, since they would lose the keyboard's focus.
function setPager(button, page, isPossible) {
  button.ariaDisabled = String(!isPossible);
  button.onclick = isPossible ? () => change({ page: page > 1 ? page : null }) : null;
}

export class ObjectList {
  #queryHasChanged = changeDetector();

  constructor(slide) {
    this.slide = slide;
    const onSort = (order) => change({ sort: orderAsText(order), page: null });
    this.list = new List(byId("objects"), onSort, (object) => goTo(slide, object));
    this.#empty("Loading objects…");
  }

  follow() {
    const query = [readOrder("sort", "-area_um2"), readNumbers("page", 1)?.[0] ?? 1, hiddenLabels(this.slide)];
    if (this.#queryHasChanged(...query)) this.#load(...query);
    else this.#markChosen();
  }

  close() {
    turns.take();
  }

  #markChosen() {
    const chosen = readAddress().get("object");
    this.list.mark(({ id }) => objectKey(this.slide, id) === chosen);
  }

  #empty(reason) {
    this.list.clear();
    byId("object-count").textContent = reason;
    for (const id of ["earlier", "later"]) setPager(byId(id), 1, false);
  }

  async #load({ column, descending }, page, hidden) {
    const isLatest = turns.take();
    const sorting = [["sort", column], ["page", page - 1], ...(descending ? [["descending", ""]] : [])];
    try {
      const answer = await ask("objects", [...about(this.slide, hidden), ...sorting]);
      if (isLatest()) this.#show(answer, descending);
    } catch (error) {
      if (!isLatest()) return;
      this.#empty("Objects not loaded");
      problems.say("objects", `The objects could not be listed. ${error.message}`);
    }
  }

  // The server counts pages from 0, and the address from 1.
  #show({ sort, page, start, total, columns, rows }, descending) {
    const end = start + rows.length;
    const listed = new Set([...FIRST_COLUMNS.filter((column) => columns.includes(column)), ...columns]);
    problems.say("objects", null);
    byId("object-count").textContent = total ? `Objects ${spelt(start + 1)} to ${spelt(end)} of ${spelt(total)}` : "No objects";
    setPager(byId("earlier"), page, start > 0);
    setPager(byId("later"), page + 2, end < total);
    this.list.fill([...listed], rows, { column: sort, descending });
    this.#markChosen();
  }
}
