// All that the user has chosen lives in the address, after the #. So Reload, Back and a copied link show the same.
// A control changes the address, and the page then follows it.

// These are about one slide. The others go along to the next.
const OF_ONE_SLIDE = { at: null, turn: null, mirror: null, page: null, object: null, region: null };

export const readAddress = () => new URLSearchParams(location.hash.slice(1));

// A change is a value, a list of values, or null for none.
function addressWith(changes) {
  const address = readAddress();
  for (const [key, value] of Object.entries(changes)) {
    address.delete(key);
    for (const item of [value ?? []].flat()) address.append(key, item);
  }
  return `#${address}`.replaceAll("%2C", ",");
}

// Without a name it leads to the table of slides.
export const linkToSlide = (name) => addressWith({ ...OF_ONE_SLIDE, slide: name });

export function change(changes) {
  history.replaceState(null, "", addressWith(changes));
  dispatchEvent(new Event("hashchange"));
}

// A change that Back undoes.
export function jump(changes) {
  location.hash = addressWith(changes);
}

export const isListed = (key, value) => readAddress().getAll(key).includes(value);

// Adds a value to one of the address's lists, or takes it out.
export function changeList(key, value, isAdded) {
  const others = readAddress().getAll(key).filter((item) => item !== value);
  change({ [key]: isAdded ? [...others, value] : others });
}

// The numbers under `key`, or null unless there are `count` of them. People edit addresses, and mail cuts them short.
export function readNumbers(key, count) {
  const numbers = readAddress().get(key)?.split(",").map(parseFloat);
  return numbers?.length === count && numbers.every(Number.isFinite) ? numbers : null;
}

// A table's order is written as its column, with a minus before it for descending.
export function readOrder(key, usual) {
  const text = readAddress().get(key) ?? usual;
  return { column: text.replace(/^-/, ""), descending: text.startsWith("-") };
}

export const orderAsText = ({ column, descending }) => (descending ? `-${column}` : column);

// Gives a function that tells whether its arguments differ from those of its last call.
export function changeDetector() {
  let last;
  return (...values) => {
    const earlier = last;
    last = JSON.stringify(values);
    return last !== earlier;
  };
}
