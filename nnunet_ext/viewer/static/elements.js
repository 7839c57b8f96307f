// Makes the page's elements. Users' text only ever enters the page as text.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS(byId("drawing").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const swatch = (colour) => element("span", { className: "swatch", style: `background: rgb(${colour})` });

// `options` are { value, title, group }. Those with a group go under its heading.
export function fillSelect(select, options) {
  select.replaceChildren();
  for (const group of new Set(options.map((option) => option.group))) {
    const members = options.filter((option) => option.group === group);
    const made = members.map(({ title, value }) => new Option(title, value));
    select.append(...(group ? [element("optgroup", { label: group }, ...made)] : made));
  }
}
