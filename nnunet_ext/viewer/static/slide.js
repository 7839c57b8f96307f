// The page of one slide, which is made of parts that each follow the address.

import { Choice } from "./choice.js";
import { ClassSwitches } from "./classes.js";
import { byId, element } from "./elements.js";
import { Layers } from "./layers.js";
import { ObjectList } from "./objects.js";
import { Outlines } from "./outlines.js";
import { Picture } from "./picture.js";

function showWarnings(warnings) {
  const [summary, list] = byId("warnings").children;
  const count = warnings.length === 1 ? "1 warning" : `${warnings.length} warnings`;
  byId("warnings").hidden = !warnings.length;
  summary.replaceChildren(element("strong", {}, count), element("span", {}, `: ${warnings[0]}`));
  list.replaceChildren(...warnings.map((text) => element("p", {}, text)));
}

export class SlidePage {
  // `slide` is the server's description, with the slide's `name`, its result's `version` and `hasScan`.
  constructor(slide, warnings) {
    byId("slide-page").hidden = false;
    showWarnings([...new Set([...warnings, ...slide.warnings])]);
    // Only now, since it takes its size from a page that is showing.
    const picture = new Picture(slide);
    this.parts = [
      picture,
      new Layers(slide, picture),
      new ClassSwitches(slide),
      new Outlines(slide),
      new ObjectList(slide),
      new Choice(slide),
    ];
  }

  follow() {
    for (const part of this.parts) part.follow();
  }

  close() {
    for (const part of this.parts) part.close?.();
    byId("slide-page").hidden = true;
  }
}

function showPanel(isShown) {
  byId("panel").hidden = !isShown;
  byId("panel-switch").ariaExpanded = String(isShown);
}

// On a small screen the picture starts with all the room.
const hasRoom = matchMedia("(min-width: 1101px) and (min-height: 501px)").matches;
showPanel(hasRoom);
for (const section of byId("panel").querySelectorAll("details")) {
  // Of sections with one name, only one is open at a time.
  Object.assign(section, hasRoom ? { open: true } : { name: "section" });
}
byId("panel-switch").onclick = () => showPanel(byId("panel").hidden);
