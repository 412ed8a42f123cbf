// To prevent XSS, text from the server is only ever inserted as text nodes.
const $ = (id) => document.getElementById(id);

let view = null;
let ranks = [];
let marked = 0; // The index of the reply that the keyboard acts on.
let busy = false;

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function showError(message) {
  $("problem").textContent = message;
  $("problem").hidden = !message;
}

async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.secret) headers.Authorization = `Bearer ${sessionStorage.secret}`;
  const response = await fetch(`api/${path}`, { method: "POST", headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The server does not answer. Your ranks are still here: try again when it is back.");
  });
  if (response.status === 401) askForRater(true);
  const result = await response.json();
  if (!response.ok) throw new Error(result.error.message);
  return result;
}

// The page advances only once the server confirms that the judgement is saved.
async function send(path, body = {}) {
  if (busy) return;
  busy = true;
  try {
    view = await post(path, { rater: sessionStorage.rater, samples: view?.samples, ...body });
    showError("");
    show();
  } catch (error) {
    showError(error.message);
    if (!view) askForRater(!$("key-field").hidden);
  } finally {
    busy = false;
  }
}

function askForRater(withKey) {
  $("entry").hidden = false;
  $("work").hidden = $("who").hidden = true;
  $("key-field").hidden = !withKey;
  $("name").value = sessionStorage.rater ?? "";
  $("name").focus();
}

function show() {
  const { item, tally } = view;
  $("entry").hidden = true;
  $("work").hidden = $("who").hidden = false;
  $("title").textContent = view.title;
  $("who").textContent = sessionStorage.rater;
  $("instructions").textContent = view.instructions;
  $("finished").hidden = Boolean(item);
  $("tie").disabled = $("skip").disabled = !item;
  $("undo").disabled = !tally.raters.some((counts) => counts.rater === sessionStorage.rater);
  const text = (content) => element("div", { class: "text", dir: "auto" }, content);
  const turn = ({ role, content }) => element("div", {}, element("div", { class: "role" }, role), text(content));
  $("prompt").replaceChildren(...(item?.prompt ?? []).map(turn));
  ranks = (item?.replies ?? []).map(() => null);
  const card = (reply, index) => element("li", {}, text(reply), rankButtons(index));
  $("replies").replaceChildren(...(item?.replies ?? []).map(card));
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

function mark(reply) {
  marked = Math.max(0, Math.min(reply, ranks.length - 1));
  [...$("replies").children].forEach((card, index) => {
    card.classList.toggle("marked", index === marked);
    card.querySelectorAll("button").forEach((button, position) => {
      button.setAttribute("aria-pressed", ranks[index] === position + 1);
    });
  });
  $("save").disabled = !ranks.length || ranks.includes(null);
}

function rank(reply, value) {
  ranks[reply] = value;
  mark(reply + 1);
}

function move(step) {
  mark(marked + step);
  $("replies").children[marked]?.scrollIntoView({ block: "nearest" });
}

const judge = (itemRanks) => send("judge", { item: view.item.number, ranks: itemRanks });
$("save").onclick = () => judge(ranks);
$("tie").onclick = () => judge(ranks.map(() => 1));
$("skip").onclick = () => judge(null);
$("undo").onclick = () => send("undo");
$("who").onclick = () => askForRater(false);

$("entry").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.rater = $("name").value.trim();
  if ($("key").value) sessionStorage.secret = $("key").value;
  send("next");
};

document.onkeydown = (event) => {
  if ($("work").hidden || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  const key = event.key.toLowerCase();
  // On a button that has keyboard focus, Enter presses that button instead of saving.
  if (key === "enter" && event.target.matches("nav :focus-visible, #who, [aria-pressed=false]")) return;
  const button = { enter: "save", t: "tie", s: "skip", u: "undo" }[key];
  if (button) $(button).click();
  else if (key === "arrowup" || key === "arrowdown") move(key === "arrowup" ? -1 : 1);
  else if (/^[1-9]$/.test(key) && Number(key) <= ranks.length) {
    rank(marked, Number(key));
    move(0);
  } else return;
  event.preventDefault();
};

try {
  const rater = sessionStorage.rater ?? (await post("rater", {})).rater;
  if (rater) sessionStorage.rater = rater;
  rater ? send("next") : askForRater(false);
} catch (error) {
  if ($("entry").hidden) showError(error.message);
}
