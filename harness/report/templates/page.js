"use strict";
const PAGE = 300;
const { texts, cells: packed, verdicts } = JSON.parse(document.getElementById("data").textContent);
const cells = packed.map((row) => {
  const [stem, target, verdict, evidence, summary, cause] = row.slice(0, 6).map((index) => texts[index]);
  const bracket = stem.lastIndexOf("[");
  const id = `${stem}${target}]`;
  return { id, name: stem.slice(0, bracket), point: stem.slice(bracket + 1, -1) || "(no params)", target, verdict,
    evidence, summary, cause, details: row[6], plot: row[7], words: `${id} ${summary}`.toLowerCase() };
});
const hidden = new Set(), opened = new Set();
let limit = PAGE, chosen = null;
const find = (selector) => document.querySelector(selector);
const gravest = (group) => group.reduce((worst, cell) => Math.min(worst, verdicts.indexOf(cell.verdict)), Infinity);

// Everything reaches the page as a text node, so a name or a message is never markup.
function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// A long name breaks between its parts. Only a part that is wider than the line breaks too, after an underscore.
function breakable(name) {
  const words = (part) => part.split(/(?<=_)/).flatMap((word) => [word, make("wbr", {})]);
  return name.split(/(?<=\/|::|-)|(?=\[)/).map((part) => make("span", { className: "part" }, ...words(part)));
}

function groupBy(list, key) {
  const groups = new Map();
  for (const cell of list) (groups.get(cell[key]) ?? groups.set(cell[key], []).get(cell[key])).push(cell);
  return groups;
}

function chip(tag, verdict, label, group, properties = {}) {
  const evidence = [...groupBy(group, "evidence").keys()].filter(Boolean).join(" ");
  return make(tag, { className: `chip ${verdict}`, ...properties }, label, make("small", {}, evidence));
}

function* tableRows(shown, targets) {
  for (const [name, group] of [...groupBy(shown, "name")].sort((a, b) => gravest(a[1]) - gravest(b[1]))) {
    yield () => {
      const toggle = () => { opened.delete(name) || opened.add(name); draw(); };
      const byTarget = groupBy(group, "target");
      const title = make("button", { onclick: toggle, ariaExpanded: opened.has(name) }, opened.has(name) ? "▾ " : "▸ ", ...breakable(name));
      return make("tr", {}, make("th", {}, title), ...targets.map((target) => make("td", {},
        ...[...groupBy(byTarget.get(target) ?? [], "verdict")].map(([verdict, some]) =>
          chip("button", verdict, `${some.length} ${verdict}`, some, { onclick: () => { opened.add(name); choose(some[0]); } })))));
    };
    if (!opened.has(name)) continue;
    for (const [point, some] of [...groupBy(group, "point")].sort((a, b) => gravest(a[1]) - gravest(b[1]))) {
      yield () => make("tr", { className: "point" }, make("th", {}, ...breakable(point)), ...targets.map((target) => make("td", {},
        ...some.filter((cell) => cell.target === target).map((cell) =>
          chip("button", cell === chosen ? `${cell.verdict} chosen` : cell.verdict, cell.verdict, [cell], { onclick: () => choose(cell) })))));
    }
  }
}

function draw() {
  const words = find("#search").value.toLowerCase().split(/\s+/);
  const picked = ["target", "evidence", "cause"].map((key) => [key, find(`#${key}`).value]).filter(([, value]) => value);
  const shown = cells.filter((cell) => !hidden.has(cell.verdict) && picked.every(([key, value]) => cell[key] === value)
    && words.every((word) => cell.words.includes(word)));
  const targets = [...groupBy(shown, "target").keys()].sort();
  const rows = [...tableRows(shown, targets)];
  find("thead").replaceChildren(make("tr", {}, ...["case", ...targets].map((name) => make("th", {}, name.replace(":", "\n")))));
  find("tbody").replaceChildren(...rows.slice(0, limit).map((build) => build()));
  Object.assign(find("#more"), { hidden: rows.length <= limit, textContent: `Show more (${rows.length - limit} rows left)` });
  find("#count").textContent = `${shown.length.toLocaleString("en")} of ${cells.length.toLocaleString("en")} cells`;
}

function figure({ axis, starts, counts }) {
  const most = Math.max(...counts);
  const bars = counts.map((count, index) => make("div", {
    title: `${count} from ${starts[index]}`, style: `height: ${count && Math.max(4, 100 * count / most)}%` }));
  return make("figure", {}, make("p", {}, `Differing elements along ${axis}, in equal slices`), make("div", { className: "bars" }, ...bars),
    make("figcaption", {}, ...[0, starts.length >> 1, starts.length - 1].map((index) => make("span", {}, starts[index]))));
}

function mapFigure({ shape, map }) {
  const patches = map.flatMap((row) => [...row].map((digit) => make("div", { style: `opacity: ${+digit && 0.25 + digit / 12}` })));
  return make("figure", {}, make("p", {}, `Where its ${shape[0]} rows and ${shape[1]} columns differ`),
    make("div", { className: "map", style: `grid-template-columns: repeat(${map[0].length}, 1fr)` }, ...patches));
}

function choose(cell) {
  chosen = cell;
  find("#detail").replaceChildren(make("h2", {}, ...breakable(cell.id)), chip("span", cell.verdict, cell.verdict, [cell]), make("p", {}, cell.summary),
    ...cell.details.map((index) => make("pre", {}, texts[index])), ...(cell.plot ? [(cell.plot.map ? mapFigure : figure)(cell.plot)] : []));
  draw();
}

const byVerdict = groupBy(cells, "verdict");
for (const verdict of verdicts.filter((each) => byVerdict.has(each))) {
  const button = chip("button", verdict, `${byVerdict.get(verdict).length.toLocaleString("en")} ${verdict}`, [], { ariaPressed: true });
  button.onclick = () => { hidden.delete(verdict) || hidden.add(verdict); button.ariaPressed = !hidden.has(verdict); draw(); };
  find("#verdicts").append(button);
}
for (const key of ["target", "evidence", "cause"]) {
  const groups = [...groupBy(cells, key)].filter(([value]) => value).sort((a, b) => b[1].length - a[1].length).slice(0, PAGE);
  find(`#${key}`).append(new Option(`any ${key}`, ""), ...groups.map(([value, some]) => new Option(`${value} (${some.length})`, value)));
  find(`#${key}`).onchange = draw;
}
find("#search").value = decodeURIComponent(location.hash.slice(1));
find("#search").oninput = draw;
find("#more").onclick = () => { limit += PAGE; draw(); };
const worst = gravest(cells), first = cells.find((cell) => cell.verdict === verdicts[worst]);
if (worst < verdicts.indexOf("unchecked")) opened.add(first.name);
first ? choose(first) : draw();
