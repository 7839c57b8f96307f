// The outlines of regions and their like, the boxes that hide each kind, and the list that goes to one.

import { changeList, isListed, jump, readAddress } from "./address.js";
import { byId, element, fillSelect, svgElement } from "./elements.js";
import { placeAround } from "./picture.js";

const KINDS = {
  region: "Regions",
  bed: "Tumour bed",
  margin: "Invasive margin",
  hotspot: "Densest mm²",
  marker: "Chosen object",
};

// A region of the user's may have the name of one of ours.
export const keyOf = ({ kind, name }) => (kind === "region" ? name : `.${kind}.${name}`);
export const pathOf = (rings) => rings.map((ring) => `M${ring.join(" ")}Z`).join("");

export function outline(kind, path) {
  const strokes = ["casing", "line"].map((stroke) => svgElement("path", { class: stroke, d: path }));
  return svgElement("g", { class: `outline ${kind}` }, ...strokes);
}

function kindSwitch(kind) {
  const onchange = ({ target }) => changeList("without", kind, !target.checked);
  const sample = svgElement("svg", { viewBox: "0 0 24 10" }, outline(kind, "M0 5H24"));
  return element("label", {}, element("input", { type: "checkbox", value: kind, onchange }), sample, KINDS[kind]);
}

function goTo(slide, place) {
  if (!place) return jump({ region: null });
  const [left, top, right, bottom] = place.bounds;
  const at = placeAround(slide, (left + right) / 2, (top + bottom) / 2, 1.2 * Math.max(right - left, bottom - top));
  jump({ region: keyOf(place), object: null, at });
}

export class Outlines {
  constructor(slide) {
    const { places } = slide;
    const kinds = new Set([...places.map(({ kind }) => kind), "marker"]);
    byId("outlines").replaceChildren(...places.map(({ kind, rings }) => outline(kind, pathOf(rings))));
    byId("kinds").replaceChildren(...[...kinds].map(kindSwitch));
    const options = places.map((place) => ({ value: keyOf(place), title: place.name, group: KINDS[place.kind] }));
    fillSelect(byId("places"), [{ value: "", title: "Choose a region" }, ...options]);
    byId("go-to").hidden = !places.length;
    byId("places").onchange = ({ target }) => goTo(slide, places.find((place) => keyOf(place) === target.value));
  }

  follow() {
    const address = readAddress();
    for (const box of byId("kinds").querySelectorAll("input")) box.checked = !isListed("without", box.value);
    byId("drawing").dataset.without = address.getAll("without").join(" ");
    byId("places").value = address.get("region") ?? "";
  }
}
