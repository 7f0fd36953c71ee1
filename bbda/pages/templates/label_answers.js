// The panel of classes beside the images: number keys, the search, and new classes.

const NONE = element("answers").dataset.none;
const NUMBER_KEYS = 9;
const search = element("search");
const titleOf = (name) => (name === NONE ? NONE_TITLE : name);

const panel = {
  onAnswer: () => {},
  classes: [],
  shown: [],
  keys: new Map(),
  chosen: null,
  matches: [],
  highlighted: 0,

  show(state, { suggested, label, guess }) {
    Object.assign(this, { classes: state.classes, chosen: label });
    // A few classes keep their keys from image to image. Among many, the likeliest get them.
    const offered = (state.run_classes <= NUMBER_KEYS ? state.classes : suggested).slice(0, NUMBER_KEYS);
    const keys = keysOf(state.classes, offered, NONE);
    this.shown = keys.size > 1 ? [...keys.keys()] : [...offered, NONE];
    this.keys = new Map([...keys].map(([name, key]) => [key, name]));
    element("suggested").replaceChildren(
      ...this.shown.map((name) => {
        const made = withKey(keys.get(name), this.choice(name, { wide: name === NONE }));
        if (name === guess) made.append(" ", make("small", "the model's guess"));
        return made;
      }),
    );
    this.showMatches();
  },

  choice(name, classes) {
    const action = () => this.onAnswer(name);
    return button(titleOf(name), action, { chosen: name === this.chosen, ...classes });
  },

  showMatches() {
    const wanted = spelling(search.value);
    const names = [...this.classes, NONE];
    const spellings = names.map((name) => spelling(titleOf(name)));
    const found = matching(spellings, wanted).map((index) => names[index]);
    this.matches = wanted ? found : [];
    this.highlighted = Math.max(0, Math.min(this.highlighted, this.matches.length - 1));
    const choices = wanted
      ? found.map((name, at) => this.choice(name, { highlighted: at === this.highlighted }))
      : found.filter((name) => !this.shown.includes(name)).map((name) => this.choice(name));
    // Never on Enter alone, or every slip in typing would make a class.
    if (wanted && !spellings.includes(wanted)) {
      const text = `Create the class “${search.value.trim()}”`;
      choices.push(withKey("Shift Enter", button(text, () => this.create(), { new: true })));
    }
    element("classes").replaceChildren(...choices);
  },

  highlight(step) {
    this.highlighted += step;
    this.showMatches();
  },

  accept() {
    if (this.matches.length) this.onAnswer(this.matches[this.highlighted]);
  },

  create() {
    if (search.value.trim()) this.onAnswer(search.value.trim());
  },

  clear() {
    search.value = "";
    this.highlighted = 0;
    document.activeElement.blur();
    this.showMatches();
  },
};

function make(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

search.oninput = () => {
  panel.highlighted = 0;
  panel.showMatches();
};
