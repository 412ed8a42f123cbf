// Text from the server only ever becomes text nodes.
const $ = (id) => document.getElementById(id);

let view = null;
let ranks = [];
let marked = 0;
let busy = false;

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function complain(message) {
  $("problem").textContent = message;
  $("problem").hidden = !message;
}

async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.secret) headers.Authorization = `Bearer ${sessionStorage.secret}`;
  const response = await fetch(`api/${path}`, { method: "POST", headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error("The server does not answer. Your ranks are still here: try again when it is back.");
  });
  if (response.status === 401) askWho(true);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

// The page moves on only once the server says that the answer is on disk.
async function send(path, body = {}) {
  if (busy) return;
  busy = true;
  try {
    view = await post(path, { rater: sessionStorage.rater, samples: view?.samples, ...body });
    complain("");
    show();
  } catch (error) {
    complain(error.message);
    if (!view) askWho(!$("key-field").hidden);
  } finally {
    busy = false;
  }
}

function askWho(withKey) {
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
  $("undo").disabled = !tally.raters.some((each) => each.rater === sessionStorage.rater);
  const text = (content) => element("div", { class: "text", dir: "auto" }, content);
  const turn = (each) => element("div", {}, element("div", { class: "role" }, each.role), text(each.content));
  $("prompt").replaceChildren(...(item?.prompt ?? []).map(turn));
  ranks = (item?.replies ?? []).map(() => null);
  $("replies").replaceChildren(...(item?.replies ?? []).map((each, at) => element("li", {}, text(each), choices(at))));
  showTally(tally);
  mark(0);
  document.activeElement.blur();
  scrollTo(0, 0);
}

function choices(reply) {
  const buttons = ranks.map((_, place) => {
    const button = element("button", { type: "button" }, `${place + 1}`);
    button.onclick = () => rank(reply, place + 1);
    return button;
  });
  return element("div", { role: "group", "aria-label": `Rank of reply ${reply + 1}` }, ...buttons);
}

function showTally(tally) {
  const share = (each) => (each.pairs ? `${Math.round(100 * each.agreement)}% of ${each.pairs} pairs` : "");
  Object.assign($("progress"), { max: tally.items, value: tally.ranked });
  $("count").textContent = `${tally.ranked} of ${tally.items} ranked.` + (tally.pairs ? ` Raters agree on ${share(tally)}.` : "");
  const cells = (each) => [each.rater, each.ranked, each.skipped, share(each)].map((cell) => element("td", {}, `${cell}`));
  $("raters").tBodies[0].replaceChildren(...tally.raters.map((each) => element("tr", {}, ...cells(each))));
  $("raters").hidden = !tally.raters.length;
}

function mark(reply) {
  marked = Math.max(0, Math.min(reply, ranks.length - 1));
  [...$("replies").children].forEach((card, at) => {
    card.classList.toggle("marked", at === marked);
    card.querySelectorAll("button").forEach((button, place) => button.setAttribute("aria-pressed", ranks[at] === place + 1));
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

const judge = (given) => send("judge", { item: view.item.number, ranks: given });
$("save").onclick = () => judge(ranks);
$("tie").onclick = () => judge(ranks.map(() => 1));
$("skip").onclick = () => judge(null);
$("undo").onclick = () => send("undo");
$("who").onclick = () => askWho(false);

$("entry").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.rater = $("name").value.trim();
  if ($("key").value) sessionStorage.secret = $("key").value;
  send("next");
};

document.onkeydown = (event) => {
  if ($("work").hidden || event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  const key = event.key.toLowerCase();
  // Enter belongs to a button that was reached by Tab.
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
  rater ? send("next") : askWho(false);
} catch (error) {
  if ($("entry").hidden) complain(error.message);
}
