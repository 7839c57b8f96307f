// One tiled image in the picture: the scan or a layer. A tile that fails is hatched and named, never left empty.

import { byId, svgElement } from "./elements.js";
import { problems } from "./messages.js";
import { askForImage } from "./server.js";

// The requests under way, of all images.
const pending = new Set();

async function whileLoading(request) {
  pending.add(request);
  byId("stage").ariaBusy = "true";
  try {
    return await request;
  } finally {
    pending.delete(request);
    byId("stage").ariaBusy = String(pending.size > 0);
  }
}

export class TiledImage {
  #closing = new AbortController();
  #gaps = svgElement("path", { d: "" });
  #item = null;
  #opacity = 1;

  // `key` is the layer's, or "slide" for the scan. `parameters` go with each request.
  constructor(viewer, slide, { key, title }, parameters) {
    Object.assign(this, { viewer, slide, key, title, parameters });
    byId("gaps").append(this.#gaps);
    const { width, height, tileSide, halvings } = slide;
    const tileSource = {
      width,
      height,
      tileSize: tileSide,
      minLevel: 0,
      maxLevel: halvings,
      // OpenSeadragon knows a cached tile by this.
      getTileUrl: (level, column, row) => `${this.#route(level, column, row)}?${new URLSearchParams(parameters)}`,
      hasTransparency: () => key !== "slide",
      downloadTileStart: (job) => this.#download(job),
    };
    viewer.addTiledImage({ tileSource, success: ({ item }) => this.#onAdded(item) });
  }

  setOpacity(opacity) {
    this.#opacity = opacity;
    this.#item?.setOpacity(opacity);
  }

  close() {
    this.#closing.abort();
    this.#gaps.remove();
    problems.say(this, null);
    if (this.#item) this.viewer.world.removeItem(this.#item);
  }

  #onAdded(item) {
    this.#item = item;
    if (this.#closing.signal.aborted) this.close();
    else item.setOpacity(this.#opacity);
  }

  #route(level, column, row) {
    return `tile/${this.key}/${this.slide.halvings - level}/${column}/${row}`;
  }

  async #download(job) {
    const [{ level, x, y }, { signal }] = [job.tile, this.#closing];
    try {
      job.finish(await whileLoading(askForImage(this.#route(level, x, y), this.parameters, signal)), null, "rasterBlob");
    } catch (error) {
      if (!signal.aborted) this.#showGap(level, x, y, error.message);
      job.fail(signal.aborted ? "It is no longer shown." : error.message, null);
    }
  }

  #showGap(level, column, row, cause) {
    const { width, height, tileSide, halvings } = this.slide;
    const side = tileSide * 2 ** (halvings - level);
    const [left, top] = [column * side, row * side];
    const [right, bottom] = [Math.min(left + side, width), Math.min(top + side, height)];
    this.#gaps.setAttribute("d", `${this.#gaps.getAttribute("d")}M${left} ${top}H${right}V${bottom}H${left}Z`);
    problems.say(this, `${this.title} could not be loaded where the picture is hatched in red. ${cause}`);
  }
}
