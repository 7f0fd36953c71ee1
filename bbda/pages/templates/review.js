const sample = JSON.parse(element("sample").textContent);
const search = element("search");
const NONE = sample.classes.length;
const SKIPPED = -1;

// An answer is an index into sample.cells, or SKIPPED. Each is stored under a key of its own, so
// that two tabs add to each other's answers. Those that the browser refuses to store stay here.
const unstored = new Map();
const storageKey = (index) => `bbda ${sample.name} ${index}`;

function answerTo(index) {
  if (unstored.has(index)) return unstored.get(index);
  try {
    return JSON.parse(localStorage.getItem(storageKey(index)));
  } catch {
    return null;
  }
}

function store(index, value) {
  try {
    localStorage.setItem(storageKey(index), value);
    unstored.delete(index);
  } catch {
    unstored.set(index, value);
  }
}

const isLabel = (value) => value !== null && value !== SKIPPED;
const titles = [...sample.classes, NONE_TITLE];
const spellings = titles.map(spelling);

let position = 0;
while (position < sample.items.length && answerTo(position) !== null) position += 1;
let matches = [];
let highlighted = 0;
let answerKeys = {};

function choice(index, chosen, isHighlighted) {
  const classes = { chosen: chosen === index, highlighted: isHighlighted };
  return button(titles[index], () => answer(index), classes);
}

function showClasses() {
  const wanted = spelling(search.value);
  const chosen = answerTo(position);
  const found = matching(spellings, wanted).filter((index) => wanted || index !== NONE);
  matches = wanted ? found : [];
  element("classes").replaceChildren(
    ...found.map((index, at) => choice(index, chosen, wanted !== "" && at === highlighted)),
  );
}

function show() {
  const item = sample.items[position];
  const answers = sample.items.map((_, index) => answerTo(index));
  element("progress").textContent =
    (item ? `Image ${position + 1} of ${answers.length} · ` : "") +
    `${answers.filter(isLabel).length} of ${answers.length} answered`;
  element("steps").replaceChildren(
    ...answers.map((value, index) => {
      const skipped = value === SKIPPED;
      const classes = { answered: isLabel(value), skipped, current: index === position };
      const step = button("", () => goTo(index), classes);
      return Object.assign(step, { title: `Image ${index + 1}`, tabIndex: -1 });
    }),
  );
  element("back").disabled = position === 0;
  element("next").disabled = !item;
  element("unstored").hidden = unstored.size === 0;
  element("question").hidden = !item;
  element("done").hidden = Boolean(item);
  if (!item) return;
  element("picture").hidden = !item.picture;
  element("missing").hidden = Boolean(item.picture);
  if (item.picture) element("picture").src = item.picture;
  const keys = keysOf(sample.classes, item.suggested.map((index) => titles[index]), NONE_TITLE);
  answerKeys = Object.fromEntries(
    [...keys].map(([title, key]) => [key, () => answer(titles.indexOf(title))]),
  );
  element("suggested").replaceChildren(
    ...item.suggested.map((index) =>
      withKey(keys.get(titles[index]), choice(index, answers[position], false)),
    ),
  );
  element("none").firstChild.textContent = keys.get(NONE_TITLE);
  element("none").classList.toggle("chosen", answers[position] === NONE);
  showClasses();
}

function goTo(index) {
  position = Math.max(0, Math.min(index, sample.items.length));
  search.value = "";
  highlighted = 0;
  document.activeElement.blur();
  show();
  if (element("frame").getBoundingClientRect().top < 0) scrollTo(0, 0);
}

function answer(value) {
  if (value === undefined || position >= sample.items.length) return;
  // Skipping never erases a label, which may have come from another tab a moment ago.
  if (value !== SKIPPED || answerTo(position) === null) store(position, value);
  goTo(position + 1);
}

function save() {
  const quoted = (cell) => `"${cell.replaceAll('"', '""')}"`;
  const rows = sample.items.map(({ row: [path, , ...others] }, index) => [
    path,
    sample.cells[answerTo(index)] ?? "",
    ...others,
  ]);
  const lines = [sample.header, ...rows].map((row) => `${row.map(quoted).join(",")}\r\n`);
  // The byte order mark makes Excel read the file as UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: sample.file }).click();
  // Or Space would press the button again.
  if (document.activeElement !== search) document.activeElement.blur();
}

function highlight(step) {
  highlighted = Math.max(0, Math.min(highlighted + step, matches.length - 1));
  showClasses();
}

const searchKeys = {
  Enter: () => answer(matches[highlighted]),
  Escape: () => goTo(position),
  ArrowDown: () => highlight(1),
  ArrowUp: () => highlight(-1),
};
const emptySearchKeys = { ...searchKeys, " ": () => answer(SKIPPED) };
const pageKeys = {
  " ": () => answer(SKIPPED),
  "/": () => search.focus(),
  ArrowLeft: () => goTo(position - 1),
  ArrowRight: () => goTo(position + 1),
  Enter: () => position === sample.items.length && save(),
};

document.onkeydown = (event) => {
  const isCommand = event.ctrlKey || event.metaKey;
  const pressesButton = event.target.matches("button") && [" ", "Enter"].includes(event.key);
  if (pressesButton || event.altKey || event.isComposing) return;
  const keysInSearch = search.value ? searchKeys : emptySearchKeys;
  const keysOnScreen = event.target === search ? keysInSearch : { ...answerKeys, ...pageKeys };
  const keys = isCommand ? { s: save } : keysOnScreen;
  if (keys[event.key]) {
    event.preventDefault();
    // A key held a moment too long must not answer for images that nobody has seen.
    if (!event.repeat || event.key.startsWith("Arrow")) keys[event.key]();
  } else if (!isCommand && event.key.length === 1) {
    search.focus();
  }
};
search.oninput = () => {
  highlighted = 0;
  showClasses();
};
element("save").onclick = element("finish").onclick = once(save);
element("none").onclick = once(() => answer(NONE));
element("skip").onclick = once(() => answer(SKIPPED));
element("back").onclick = () => goTo(position - 1);
element("next").onclick = () => goTo(position + 1);
window.onstorage = show;
window.onbeforeunload = (event) => {
  if (unstored.size) event.preventDefault();
};
show();
