// To prevent XSS, text from the server is only ever inserted as text nodes.
const $ = (id) => document.getElementById(id);

const REPEAT_MS = 500; // The usual double-click interval.

let view = null;
let name = null; // The name that `view` was fetched under, which decides the order of its replies.
let ranks = [];
let marked = 0; // The index of the reply that the keyboard acts on.
let pending = null; // The route of the request in flight.
let revisiting = false; // Whether the rater is going through the prompts that they skipped.
let paused = []; // The ids of the buttons that are off for REPEAT_MS.
let pauseTimer;

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function showMessage(id, message) {
  $(id).textContent = message ?? "";
  $(id).hidden = !message;
}

const showError = (message) => showMessage("problem", message);

async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.secret) headers.Authorization = `Bearer ${sessionStorage.secret}`;
  let response, result;
  try {
    response = await fetch(`api/${path}`, { method: "POST", headers, body: JSON.stringify(body) });
    result = await response.json();
  } catch {
    throw new Error("The server does not answer. Your ranks are still here: try again when it is back.");
  }
  if (response.status === 401) askForRater(true);
  if (!response.ok) throw new Error(result.error?.message ?? `The server answered ${response.status}. Try again.`);
  return result;
}

// The page is frozen until the server answers, and advances only once the judgement is saved.
async function send(path, body, buttonsToPause = []) {
  if (pending) return;
  const request = { rater: name, samples: view?.samples, ...body };
  pending = path;
  showError("");
  showControls();
  try {
    view = await post(path, request);
    name = sessionStorage.rater = request.rater;
    revisiting = Boolean(view.item && (request.revisit || (path === "undo" && revisiting)));
    show();
    pause(buttonsToPause);
  } catch (error) {
    showError(error.message);
    if (!view) askForRater(!$("key-field").hidden);
  } finally {
    pending = null;
    showControls();
  }
}

function pause(buttons) {
  paused = buttons;
  clearTimeout(pauseTimer);
  if (buttons.length) pauseTimer = setTimeout(pause, REPEAT_MS, []);
  showControls();
}

function askForRater(withKey) {
  $("entry").hidden = false;
  $("work").hidden = $("who").hidden = true;
  $("key-field").hidden = !withKey;
  $("name").value ||= sessionStorage.rater ?? localStorage.rater ?? "";
  $("name").focus();
}

function show() {
  const { item, tally } = view;
  $("entry").hidden = true;
  $("work").hidden = $("who").hidden = false;
  $("title").textContent = view.title;
  $("who").textContent = view.rater;
  $("instructions").textContent = view.instructions;
  $("finished").hidden = Boolean(item || view.skipped);
  $("skipped").hidden = Boolean(item || !view.skipped);
  $("skipped-count").textContent = `That was the last prompt. You skipped ${view.skipped}.`;
  const text = (content) => element("div", { class: "text", dir: "auto" }, content);
  const turn = ({ role, content }) => element("div", {}, element("div", { class: "role" }, role), text(content));
  $("prompt").replaceChildren(...(item?.prompt ?? []).map(turn));
  ranks = item?.ranks ?? (item?.replies ?? []).map(() => null);
  const card = (reply, index) => {
    const body = element("div", { class: "reply" }, text(reply));
    if (item.truncated[index]) body.append(element("p", { class: "truncated" }, "Cut off here, at the length limit."));
    return element("li", {}, body, rankButtons(index));
  };
  $("replies").replaceChildren(...(item?.replies ?? []).map(card));
  $("scale").hidden = !item;
  showMessage("notice", view.notice);
  showTally(tally);
  mark(0);
  document.activeElement.blur();
  scrollTo(0, 0);
}

function rankButtons(reply) {
  const buttons = ranks.map((_, position) => {
    const button = element("button", { type: "button" }, `${position + 1}`);
    button.onclick = () => rank(reply, position + 1);
    return button;
  });
  return element("div", { role: "group", "aria-label": `Rank of reply ${reply + 1}` }, ...buttons);
}

function showTally(tally) {
  const formatAgreement = ({ pairs, agreement }) => (pairs ? `${Math.round(100 * agreement)}% of ${pairs} pairs` : "");
  Object.assign($("progress"), { max: tally.items, value: tally.ranked });
  const overall = tally.pairs ? ` Raters agree on ${formatAgreement(tally)}.` : "";
  $("count").textContent = `${tally.ranked} of ${tally.items} ranked.${overall}`;
  const cells = (counts) =>
    [counts.rater, counts.ranked, counts.skipped, formatAgreement(counts)].map((cell) => element("td", {}, `${cell}`));
  $("raters").tBodies[0].replaceChildren(...tally.raters.map((counts) => element("tr", {}, ...cells(counts))));
  $("raters").hidden = !tally.raters.length;
}

function showControls() {
  const enabled = {
    save: view?.item,
    tie: view?.item,
    skip: view?.item,
    undo: view?.last_item != null,
    revisit: true,
    who: true,
  };
  for (const id in enabled) $(id).disabled = Boolean(pending) || !enabled[id] || paused.includes(id);
  $("status").textContent = { judge: "Saving…", undo: "Undoing…", next: "Loading…" }[pending] ?? "";
  [...$("replies").children].forEach((card, index) => {
    card.classList.toggle("marked", index === marked);
    card.querySelectorAll("button").forEach((button, position) => {
      button.setAttribute("aria-pressed", ranks[index] === position + 1);
      button.disabled = Boolean(pending);
    });
  });
}

function mark(reply) {
  marked = Math.max(0, Math.min(reply, ranks.length - 1));
  showControls();
}

function rank(reply, value) {
  ranks[reply] = value;
  showMessage("notice", "");
  pause([]); // Whoever gives a rank has seen the prompt.
  mark(reply + 1);
}

function move(step) {
  mark(marked + step);
  $("replies").children[marked]?.scrollIntoView({ block: "nearest" });
}

function askForMissingRanks() {
  const missing = ranks.filter((value) => value === null).length;
  showMessage("notice", `Not saved: ${missing === 1 ? "1 reply has" : `${missing} replies have`} no rank yet.`);
  mark(ranks.indexOf(null));
  $("replies").children[marked].lastChild.scrollIntoView({ block: "nearest" });
}

const judgement = (itemRanks) => ["judge", { item: view.item.number, ranks: itemRanks, revisit: revisiting }];
const requests = {
  save: () => judgement(ranks),
  tie: () => judgement(ranks.map(() => 1)),
  skip: () => judgement(null),
  undo: () => ["undo", { item: view.last_item }],
  revisit: () => ["next", { revisit: true }],
};
for (const [id, request] of Object.entries(requests)) {
  $(id).onclick = (event) => {
    // A second press, or a stray "All equal", would answer the next prompt unseen. `detail` counts a run of clicks.
    if (event.detail > 1) return;
    if (id === "save" && ranks.includes(null)) askForMissingRanks();
    else send(...request(), [id, "tie"]);
  };
}
$("who").onclick = () => askForRater(false);

$("entry").onsubmit = (event) => {
  event.preventDefault();
  if ($("key").value) sessionStorage.secret = $("key").value;
  localStorage.rater = $("name").value.trim();
  send("next", { rater: localStorage.rater });
};

// Enter presses a focused button instead of saving, so only Tab may give a button the focus, and other input ends it.
document.onmousedown = (event) => {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  document.activeElement.blur();
};

document.onkeydown = (event) => {
  if ($("work").hidden || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (key === "enter" && !event.repeat && event.target.matches("button:not([aria-pressed=true])")) return;
  const button = { enter: "save", t: "tie", s: "skip", u: "undo" }[key];
  const step = { arrowup: -1, arrowdown: 1 }[key];
  if (!button && !step && !(/^[1-9]$/.test(key) && Number(key) <= ranks.length)) return;
  if (step && event.repeat) return; // A held arrow scrolls.
  event.preventDefault();
  document.activeElement.blur();
  if (pending || event.repeat) return;
  if (paused.includes(button)) pause(paused); // However long a burst of presses lasts, it is one answer.
  else if (button) $(button).click();
  else if (step) move(step);
  else {
    rank(marked, Number(key));
    move(0);
  }
};

try {
  // This tab's name comes first, then `--rater`, then the name last typed in this browser.
  const rater = sessionStorage.rater ?? (await post("rater", {})).rater ?? localStorage.rater;
  rater ? send("next", { rater }) : askForRater(false);
} catch (error) {
  if ($("entry").hidden) showError(error.message);
}
