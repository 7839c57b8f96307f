// The boxes that hide classes. The address names those under `hide`.

import { change, changeList, isListed } from "./address.js";
import { byId, element, swatch } from "./elements.js";

const isHidden = ({ name }) => isListed("hide", name);

export const hiddenLabels = (slide) => slide.classes.filter(isHidden).map(({ label }) => label);

function classSwitch({ name, colour }) {
  const onchange = ({ target }) => changeList("hide", name, !target.checked);
  return element("label", {}, element("input", { type: "checkbox", onchange }), swatch(colour), name);
}

export class ClassSwitches {
  constructor({ classes }) {
    this.classes = classes;
    byId("classes").replaceChildren(...classes.map(classSwitch));
    byId("all-classes").hidden = classes.length < 3;
    byId("show-all").onclick = () => change({ hide: null });
    byId("hide-all").onclick = () => change({ hide: classes.map(({ name }) => name) });
  }

  follow() {
    const hidden = this.classes.filter(isHidden);
    byId("classes").querySelectorAll("input").forEach((box, place) => (box.checked = !isHidden(this.classes[place])));
    byId("class-count").textContent = hidden.length ? `Classes, ${hidden.length} of ${this.classes.length} hidden` : "Classes";
    // On the picture too, since the panel may be closed and a layer without a class looks like one that found none.
    byId("hidden-classes").textContent = hidden.length ? `Hidden: ${hidden.map(({ name }) => name).join(", ")}` : "";
  }
}
