// The chosen object or region: its marker on the slide, and its figures.

import { change, changeDetector, readAddress } from "./address.js";
import { byId, element } from "./elements.js";
import { notices, problems } from "./messages.js";
import { objectKey } from "./objects.js";
import { keyOf, outline, pathOf } from "./outlines.js";
import { Turns, about, ask } from "./server.js";
import { fillTable, heading, spelt } from "./tables.js";

const turns = new Turns();

function figureList(figures) {
  const known = Object.entries(figures).filter(([, value]) => (value ?? "") !== "");
  const pair = ([column, value]) => element("div", {}, element("dt", {}, heading(column)), element("dd", {}, spelt(value)));
  return element("dl", {}, ...known.map(pair));
}

function show({ kind, name, rings, figures, tables = [] }) {
  const filled = tables.filter((rows) => rows.length).map((rows) => fillTable(element("table", {}), Object.keys(rows[0]), rows));
  byId("marker").replaceChildren(outline(kind, pathOf(rings)));
  byId("chosen-name").textContent = name;
  byId("figures").replaceChildren(figureList(figures), ...filled);
  byId("chosen").hidden = false;
  // The figures take room from the list.
  byId("objects").querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
}

// For an object whose outline is not at hand, as after its file was saved again in QuPath.
function squareAround({ x, y, long_axis_um }, mpp) {
  const reach = long_axis_um / mpp / 2;
  return [[x - reach, y - reach], [x + reach, y - reach], [x + reach, y + reach], [x - reach, y + reach]];
}

export class Choice {
  #choiceHasChanged = changeDetector();

  constructor(slide) {
    this.slide = slide;
    byId("unchoose").onclick = () => change({ object: null, region: null });
  }

  follow() {
    const [object, region] = ["object", "region"].map((key) => readAddress().get(key));
    if (!this.#choiceHasChanged(object, region)) return;
    const isLatest = turns.take();
    byId("marker").replaceChildren();
    byId("chosen").hidden = true;
    problems.say("choice", null);
    notices.say("choice", null);
    if (object) this.#showObject(object, isLatest);
    else if (region) this.#showRegion(region);
  }

  close() {
    turns.take();
  }

  #showRegion(key) {
    const place = this.slide.places.find((candidate) => keyOf(candidate) === key);
    if (place) show(place);
    else notices.say("choice", "This result does not have the region that was chosen.");
  }

  async #showObject(key, isLatest) {
    const [{ slide }, id] = [this, parseInt(key)];
    if (key !== objectKey(slide, id)) {
      return notices.say("choice", "The chosen object is not marked, since it belongs to another result of this slide.");
    }
    try {
      const { figures, rings } = await ask(`object/${id}`, about(slide));
      const own = rings.length ? rings : [squareAround(figures, slide.mpp)];
      const onSlide = own.map((ring) => ring.map(([x, y]) => [x + slide.origin[0], y + slide.origin[1]]));
      if (isLatest()) show({ kind: "marker", name: `Object ${id}`, rings: onSlide, figures: { ...figures, id: null } });
    } catch (error) {
      if (isLatest()) problems.say("choice", `Object ${id} could not be loaded. ${error.message}`);
    }
  }
}
