// The two banners: problems, which stay until they are over, and notices, which the user closes.

import { byId, element } from "./elements.js";

class Banner {
  #texts = new Map();

  constructor(banner, list) {
    [this.banner, this.list] = [banner, list];
  }

  // Each subject has at most one message. Without a text it has none.
  say(subject, text) {
    if ((text ?? undefined) === this.#texts.get(subject)) return;
    if (text) this.#texts.set(subject, text);
    else this.#texts.delete(subject);
    this.#draw();
  }

  clear() {
    this.#texts.clear();
    this.#draw();
  }

  #draw() {
    this.banner.hidden = !this.#texts.size;
    this.list.replaceChildren(...[...new Set(this.#texts.values())].map((text) => element("p", {}, text)));
  }
}

export const problems = new Banner(byId("problem"), byId("problems"));
export const notices = new Banner(byId("notice"), byId("notices"));

byId("dismiss").onclick = () => notices.clear();
addEventListener("error", (event) => problems.say("page", event.message));
addEventListener("unhandledrejection", (event) => problems.say("page", event.reason.message));
