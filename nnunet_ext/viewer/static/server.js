// Asks the server. Every failure is an error whose message a user can read.

const STOPPED = "The viewer does not answer. If it has stopped, run `nnunet-ext view` again and open its new address.";

async function request(route, parameters, signal, read) {
  const unanswered = () => Promise.reject(new Error(STOPPED));
  const response = await fetch(`${route}?${new URLSearchParams(parameters)}`, { signal }).catch(unanswered);
  if (!response.ok) throw new Error((await response.text()) || `The viewer answered with error ${response.status}.`);
  return read(response).catch(unanswered);
}

export const ask = (route, parameters = []) => request(route, parameters, null, (response) => response.json());
export const askForImage = (route, parameters, signal) => request(route, parameters, signal, (response) => response.blob());

// The parameters of a request about a slide. With the version, the server refuses once the result is another.
export function about({ name, version }, hiddenLabels = []) {
  return [["slide", name], ["version", version], ...hiddenLabels.map((label) => ["hide", label])];
}

// Answers can arrive out of turn. For each subject, only the latest that was asked for may show.
export class Turns {
  #latest = 0;

  // Gives a function that tells whether this turn is still the latest.
  take() {
    const turn = ++this.#latest;
    return () => turn === this.#latest;
  }
}
