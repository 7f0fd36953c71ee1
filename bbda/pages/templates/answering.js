"use strict";

// What the review page and the labelling page have in common.

const MAX_CLASSES_SHOWN = 400;
const NONE_TITLE = "Unknown: none of these";

const element = (id) => document.getElementById(id);
const spelling = (name) => name.normalize("NFKC").toLowerCase().replace(/[\s_-]+/g, "");

// The second click of a double click would land on the next image, which nobody has seen.
const once = (action) => (event) => event.detail < 2 && action();

function button(text, action, classes = {}) {
  const made = document.createElement("button");
  made.textContent = text;
  made.onclick = once(action);
  for (const [name, applies] of Object.entries(classes)) made.classList.toggle(name, applies);
  return made;
}

function withKey(key, made) {
  if (key) made.prepend(Object.assign(document.createElement("kbd"), { textContent: key }), " ");
  return made;
}

// The key of each answer that has one: digits for the `offered` classes, and 0 for `none`. But
// where names begin with digits, a digit must never stand for another class than the one it spells.
function keysOf(classes, offered, none) {
  const numbered = classes.filter((name) => /^\d/.test(name));
  if (!numbered.length) return new Map([...offered.map((name, at) => [name, `${at + 1}`]), [none, "0"]]);
  const keyed = numbered.every((name) => name.length === 1) ? numbered : [];
  return new Map([...keyed.map((name) => [name, name]), [none, "-"]]);
}

// The positions of the spellings that hold `wanted`, best match first.
function matching(spellings, wanted) {
  const rank = (name) => (name === wanted ? 0 : name.startsWith(wanted) ? 1 : 2);
  return [...spellings.keys()]
    .filter((index) => spellings[index].includes(wanted))
    .sort((first, second) => rank(spellings[first]) - rank(spellings[second]))
    .slice(0, MAX_CLASSES_SHOWN);
}
