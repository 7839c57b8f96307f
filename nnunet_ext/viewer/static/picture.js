// The zoomable picture: where it looks, its scale bar, and the drawing that lies on it.
// The address has the place as `at`: the centre in QuPath's pixels, and the micrometres across the shorter side.
// Without it the whole slide shows.

import { change, readAddress, readNumbers } from "./address.js";
import { byId } from "./elements.js";

const { Point } = OpenSeadragon;
const MAX_BAR_PIXELS = 160;
const SETTINGS = {
  drawer: "canvas",
  showNavigationControl: false,
  preserveViewport: true,
  maxZoomPixelRatio: 4,
  animationTime: 0.4,
  // A browser has six connections. Two stay free for the lists, and tiles of a place that was left need not wait.
  imageLoaderLimit: 4,
  // The longest that a timer can wait. OpenSeadragon would drop a slower tile in silence.
  timeout: 2 ** 31 - 1,
  gestureSettingsMouse: { clickToZoom: false, dblClickToZoom: true },
};

// The value of `at` that shows a square of `side` level-0 pixels about (x, y).
export function placeAround(slide, x, y, side) {
  const [left, top] = slide.origin;
  return [Math.round(x - left), Math.round(y - top), Number((side * slide.mpp).toPrecision(4))].join(",");
}

function readPlace() {
  const [at, turn] = [readNumbers("at", 3), readNumbers("turn", 1)];
  return { at: at?.[2] > 0 ? at : null, turn: turn?.[0] ?? 0, mirror: readAddress().has("mirror") };
}

export class Picture {
  // The place in the address, as text, when the picture last followed or wrote it.
  #place = null;
  #hasImage = false;

  constructor(slide) {
    this.slide = slide;
    this.viewer = OpenSeadragon({ element: byId("picture"), ...SETTINGS });
    this.viewport = this.viewer.viewport;
    Object.assign(this.viewer.canvas, { role: "application", ariaLabel: "The slide. Arrow keys move it." });
    this.viewer.world.addOnceHandler("add-item", () => {
      this.#hasImage = true;
      this.#follow(true);
    });
    this.viewer.addHandler("update-viewport", () => this.#placeDrawing());
    // A banner or the panel takes room. OpenSeadragon then sets a zoom of its own, which the address's replaces.
    this.viewer.addHandler("after-resize", () => queueMicrotask(() => this.#moveTo(readPlace(), true)));
    for (const event of ["animation-finish", "flip"]) this.viewer.addHandler(event, () => this.#notePlace());
    byId("zoom-in").onclick = () => this.viewport.zoomBy(2).applyConstraints();
    byId("zoom-out").onclick = () => this.viewport.zoomBy(0.5).applyConstraints();
    byId("zoom-home").onclick = () => this.#moveTo({ at: null, turn: 0, mirror: false }, false);
    if (document.activeElement === document.body) this.viewer.canvas.focus();
  }

  // The slide's micrometres in one of the screen's pixels.
  get mpp() {
    return (this.slide.mpp * this.slide.width) / (this.viewport.getZoom(true) * this.viewport.getContainerSize().x);
  }

  follow() {
    if (this.#hasImage) this.#follow(false);
  }

  close() {
    this.viewer.destroy();
  }

  #follow(immediately) {
    if (this.#isInStep) return;
    this.#place = JSON.stringify(readPlace());
    this.#moveTo(readPlace(), immediately);
  }

  get #isInStep() {
    return this.#place === JSON.stringify(readPlace());
  }

  // The viewport's unit is the slide's width.
  #moveTo({ at, turn, mirror }, immediately) {
    const { viewport, slide } = this;
    viewport.setRotation(turn, true);
    if (at) {
      const [x, y, across] = at;
      const size = viewport.getContainerSize();
      viewport.zoomTo(((Math.min(size.x, size.y) / size.x) * slide.width * slide.mpp) / across, null, immediately);
      viewport.panTo(new Point(x + slide.origin[0], y + slide.origin[1]).divide(slide.width), immediately);
    } else {
      viewport.goHome(immediately);
    }
    viewport.setFlip(mirror);
  }

  #notePlace() {
    const { viewport, slide } = this;
    // A move can end just after Back, and before the page hears of that.
    if (!this.#isInStep || readAddress().get("slide") !== slide.name) return;
    const size = viewport.getContainerSize();
    const { x, y } = viewport.getCenter().times(slide.width);
    const side = (slide.width / viewport.getZoom() / size.x) * Math.min(size.x, size.y);
    const offCentre = Math.hypot(x - slide.width / 2, y - slide.height / 2);
    const isWhole = Math.abs(viewport.getZoom() / viewport.getHomeZoom() - 1) < 0.001 && offCentre < 1;
    const at = isWhole ? null : placeAround(slide, x, y, side);
    const [turn, mirror] = [this.#turn, viewport.getFlip()];
    // The picture is there already, so it has nothing to follow.
    this.#place = JSON.stringify({ at: at && at.split(",").map(Number), turn, mirror });
    change({ at, turn: turn || null, mirror: mirror ? "yes" : null });
  }

  get #turn() {
    return OpenSeadragon.positiveModulo(Math.round(this.viewport.getRotation()), 360);
  }

  // Gives the drawing, which is in level-0 pixels, the picture's shift, zoom, turn and mirroring.
  #placeDrawing() {
    const { viewport, slide } = this;
    const corner = viewport.pixelFromPoint(new Point(0, 0), true);
    const zoom = slide.mpp / this.mpp;
    const mirror = viewport.getFlip() ? `translate(${viewport.getContainerSize().x}) scale(-1 1)` : "";
    const transform = `${mirror} translate(${corner.x} ${corner.y}) rotate(${viewport.getRotation(true)}) scale(${zoom})`;
    byId("on-slide").setAttribute("transform", transform);
    byId("hatching").setAttribute("patternTransform", `rotate(45) scale(${1 / zoom})`);
    byId("turned").textContent = (this.#turn ? `, turned by ${this.#turn}°` : "") + (mirror ? ", mirrored" : "");
    this.#drawScaleBar();
  }

  #drawScaleBar() {
    const maxLength = MAX_BAR_PIXELS * this.mpp;
    const power = 10 ** Math.floor(Math.log10(maxLength));
    const length = ([5, 2].find((step) => step * power <= maxLength) ?? 1) * power;
    byId("scale-bar").style.width = `${length / this.mpp}px`;
    byId("scale-text").textContent = length >= 1000 ? `${length / 1000} mm` : `${length} µm`;
  }
}
