// The scan and the layer over it, with that layer's opacity and the key to its colours.

import { change, changeDetector, readAddress, readNumbers } from "./address.js";
import { hiddenLabels } from "./classes.js";
import { byId, element, fillSelect, swatch } from "./elements.js";
import { notices } from "./messages.js";
import { about } from "./server.js";
import { spelt } from "./tables.js";
import { TiledImage } from "./tiles.js";

const USUAL_OPACITY = 0.9;

// Each colour starts at the number under its left edge.
function colourBar({ title, steps }) {
  const items = steps.map(([least, colour]) => element("li", { style: `border-color: rgb(${colour})` }, spelt(least)));
  return element("figure", {}, element("figcaption", {}, title), element("ol", {}, ...items));
}

function showLegend({ legend, scale }) {
  const entries = legend.map(([name, colour]) => element("span", {}, swatch(colour), name));
  byId("legend").replaceChildren(...entries, ...(scale ? [colourBar(scale)] : []));
}

export class Layers {
  #layerHasChanged = changeDetector();

  constructor(slide, picture) {
    const { viewer } = picture;
    Object.assign(this, { slide, picture, viewer });
    viewer.addHandler("update-viewport", () => this.#showScaleIfInUse());
    if (slide.hasScan) this.scan = new TiledImage(viewer, slide, { key: "slide", title: "The slide" }, about(slide));
    fillSelect(byId("layer"), slide.layers.map((layer) => ({ ...layer, value: layer.key })));
    byId("layer").onchange = () => change({ layer: byId("layer").value });
    // Browsers limit how often the address may change, so it waits for the end of a drag.
    byId("opacity").oninput = () => this.overlay.setOpacity(byId("opacity").valueAsNumber);
    byId("opacity").onchange = () => change({ opacity: byId("opacity").value });
  }

  follow() {
    const [key, hidden] = [readAddress().get("layer"), hiddenLabels(this.slide)];
    if (this.#layerHasChanged(key, hidden)) this.#show(key, hidden);
    byId("opacity").value = readNumbers("opacity", 1)?.[0] ?? USUAL_OPACITY;
    this.overlay.setOpacity(byId("opacity").valueAsNumber);
  }

  close() {
    this.scan?.close();
    this.overlay?.close();
  }

  // A layer may show its scale's colours only from afar.
  #showScaleIfInUse() {
    byId("legend").querySelector("figure")?.toggleAttribute("hidden", this.picture.mpp < this.layer.scale.fromMpp);
  }

  #show(key, hidden) {
    const { slide } = this;
    const layer = slide.layers.find((candidate) => candidate.key === key) ?? slide.layers[0];
    const isMissing = key && key !== layer.key;
    notices.say("layer", isMissing ? `This slide has no layer "${key}", so it shows ${layer.title}.` : null);
    byId("layer").value = layer.key;
    this.layer = layer;
    showLegend(layer);
    this.overlay?.close();
    this.overlay = new TiledImage(this.viewer, slide, { ...layer, title: `The layer ${layer.title}` }, about(slide, hidden));
  }
}
