"use strict";

const TONES = {
  ready: "good", serving: "good", asleep: "calm",
  failed: "bad", failing: "bad", refusing: "bad", overloaded: "bad", stuck: "bad", ejected: "bad",
  unavailable: "bad", "roll stopped": "bad", "not ready": "bad",
};

const state = (text) => make(`span.state.${TONES[text] ?? "busy"}`, text);
const why = (text) => (text ? make("pre", text) : "");
const number = (n) => n.toLocaleString("en");
const sum = (numbers) => numbers.reduce((total, one) => total + one, 0);
const percent = (share) => (share == null ? "–" : `${Math.round(100 * share)}%`);
const duration = (s) => (s == null ? "–" : s < 1 ? `${Math.round(1000 * s)} ms` : `${s.toFixed(1)} s`);
const grouped = (items, keyOf) => [...Map.groupBy(items, keyOf)];

// What serves by the controller's word may still fail its requests, which only gateways see.
const judged = (given, tally) => (["serving", "ready"].includes(given) && tally?.trouble) || given;

function stateOf(replica, traffic) {
  if (replica.ejected) return "ejected";
  return replica.state === "ready" && replica.reason ? "stuck" : judged(replica.state, traffic[`replica:${replica.id}`]);
}

function totals({ figures, models, replicas, traffic }) {
  const ready = replicas.filter((replica) => stateOf(replica, traffic) === "ready");
  return [
    ["Replicas ready", `${ready.length} of ${replicas.length}`],
    ["Running", figures.requests],
    ["Queued", sum(models.map((model) => model.queued))],
    ["Requests a second", figures.requests_per_second.toFixed(1)],
    ["Cache hit rate", percent(figures.hit_rate)],
    ["Time to first token", duration(figures.first_token_seconds)],
  ].map(([name, value]) => make("div", make("dt", name), make("dd", value)));
}

function replicaRow(replica, traffic) {
  const { id, figures, parts } = replica;
  const where = parts.map((p) => p.node + (p.cards.length ? ` GPU ${p.cards.join(",")}` : ""));
  return row(id, [
    id, state(stateOf(replica, traffic)), where.join(" + ") || replica.url || "–",
    figures.requests, percent(figures.hit_rate), duration(figures.first_token_seconds),
    replica.restarts,
  ]);
}

// Replicas often share a reason, which then stands once.
function reasons(model, replicas) {
  const reasonOf = ({ id, reason, last_failure }) => (reason || (last_failure && `Restarted. ${last_failure}`) || "").replaceAll(id, "\0");
  const found = grouped(replicas, reasonOf).filter(([text]) => text).map(([text, some]) => {
    const more = some.length > 4 ? ` and ${some.length - 3} more` : "";
    const ids = some.slice(0, more ? 3 : 4).map((replica) => replica.id).join(", ");
    return keyed(text, why(`${ids}${more}: ${text.replaceAll("\0", some[0].id)}`));
  });
  const isRepeated = found.some((one) => one.textContent.includes(model.reason));
  return [isRepeated ? "" : why(model.reason), ...found];
}

const ERRORS = {
  engine_error: "failed in an engine", broken: "lost their replica", unavailable: "found no replica",
  overloaded: "found no room", gateway_error: "failed in a gateway", engine_refused: "were refused by an engine",
  limited: "met their tenant's limit",
};
const MISSES = {
  new: "new conversations", system_changed: "a changed system text", tools_changed: "changed tools",
  messages_changed: "changed messages", model_changed: "a changed model", evicted: "eviction", elsewhere: "another replica",
};

function lately({ outcomes, missed_tokens }) {
  const errors = Object.keys(ERRORS).filter((kind) => outcomes[kind]).map((kind) => `${number(outcomes[kind])} ${ERRORS[kind]}`);
  const misses = Object.entries(missed_tokens).sort((a, b) => b[1] - a[1]).map(([cause, tokens]) => `${number(tokens)} for ${MISSES[cause] ?? cause}`);
  return make("div.lately",
    make("p", make("small", "Requests in the last five minutes: "), `${number(outcomes.ok ?? 0)} were answered`,
      errors.length ? make("span.bad", `, ${errors.join(", ")}`) : ""),
    misses.length ? make("p", make("small", "Of their tokens, these missed the cache: "), misses.join(", ")) : "");
}

const CAUSES = { prefill: "an engine's prefill", warm_replica: "a warm replica", room: "room", start: "a replica to start" };

function queue({ queued, waits }) {
  const causes = Object.entries(waits?.causes ?? {}).map(([cause, count]) => `${count} for ${CAUSES[cause] ?? cause}`);
  return `${queued} queued` + (causes.length ? ` (${causes.join(", ")}), the oldest for ${duration(waits.longest_seconds)}` : "");
}

function adapterList(adapters) {
  const loaded = adapters.filter((one) => one.replicas.length).map((one) => `${one.name} on ${one.replicas.join(", ")}`);
  const others = adapters.filter((one) => !one.replicas.length && !one.problem).map((one) => one.name);
  const more = others.length > 20 ? ` and ${others.length - 20} more` : "";
  return make("div.adapters",
    make("p", make("small", "Adapters loaded: "), loaded.join("; ") || "none"),
    others.length ? make("p", make("small", "Loaded when asked for: "), others.slice(0, 20).join(", ") + more) : "",
    ...adapters.filter((one) => one.problem).map((one) => make("p.bad", one.problem)));
}

const SHOWN_REPLICAS = 12;

function replicaTables(replicas, traffic) {
  const headings = ["Replica", "State", "Where", "Running", "Hit rate", "First token", "Restarts"];
  const of = (some) => table(headings, some.map((replica) => replicaRow(replica, traffic)));
  if (replicas.length <= SHOWN_REPLICAS) return replicas.length ? [of(replicas)] : [];
  const groups = grouped(replicas, (replica) => stateOf(replica, traffic));
  const isFolded = ([name, some]) => name === "ready" || some.length > SHOWN_REPLICAS;
  const shown = groups.filter((group) => !isFolded(group)).flatMap(([, some]) => some);
  const folded = groups.filter(isFolded).map(([name, some]) => keyed(name, make("details", make("summary", `${some.length} ${name}`), of(some))));
  return [shown.length ? of(shown) : "", ...folded];
}

function modelCard(model, { replicas, adapters = [], traffic }) {
  const tuned = adapters.filter((adapter) => adapter.model === model.name);
  const own = replicas.filter((replica) => replica.model === model.name);
  const wanted = model.wanted == null ? "It is unknown how many are wanted" : `${model.wanted} wanted`;
  const tally = traffic[`model:${model.name}`];
  return keyed(model.name, make("article",
    make("h2", model.name, state(judged(model.state, tally)), make("small", `${wanted}, ${queue(model)}`)),
    tally ? keyed("lately", lately(tally)) : "", ...reasons(model, own), ...replicaTables(own, traffic),
    tuned.length ? adapterList(tuned) : ""));
}

function routeCard({ name, targets }, traffic) {
  const headings = ["Target", "State", "Gets", "Answered", "Refused", "Failed", "Fell back"];
  const rows = targets.map((target) => {
    const share = `${Number((100 * target.share).toPrecision(3))}% of conversations`;
    const gets = !target.is_fallback ? share : target.share ? `${share}, and fallback` : "fallback";
    const counts = [target.answered, target.refused, target.failed, target.fell_back].map(number);
    return row(target.name, [target.name, state(judged(target.state, traffic[`model:${target.name}`])), gets, ...counts]);
  });
  const title = make("h2", name, make("small", "a route, as this gateway has counted it"));
  return keyed(name, make("article", title, table(headings, rows)));
}

function nodeCard(node, replicas) {
  const places = new Map(Array.from({ length: node.gpus }, (_, card) => [`GPU ${card}`, []]));
  for (const { id, parts } of replicas) {
    let rank = 0;
    for (const part of parts) {
      for (let local = 0; local < part.ranks; local++, rank++) {
        if (part.node !== node.name) continue;
        const place = part.gpus ? `GPU ${part.cards[local] ?? "?"}` : "CPU";
        const which = parts.length * part.ranks > 1 ? ` rank ${rank}` : "";
        const share = part.gpus && part.gpus < 1 ? ` × ${part.gpus}` : "";
        places.set(place, [...(places.get(place) ?? []), id + which + share]);
      }
    }
  }
  // Cards keep their names from CUDA_VISIBLE_DEVICES, which need not count from 0.
  const cards = [...places].filter(([place]) => place !== "CPU");
  cards.filter(([, held]) => !held.length).slice(0, cards.length - node.gpus).forEach(([place]) => places.delete(place));
  const rows = [...places].map(([place, held]) =>
    make("tr", make("th", place), make("td", held.join(", ") || make("small", "free"))));
  const title = make("h3", node.name, state(node.ready ? "ready" : "not ready"), node.drained ? state("drained") : "", make("small", "a node, and what runs on it"));
  return keyed(node.name, make("article", title, why(node.reason), make("table", make("tbody", ...rows))));
}

const COUNTS = ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"];

function usageCard({ day, totals }, budgets) {
  const hasCost = totals.some((one) => one.cost != null);
  const headings = ["Tenant", "Requests", "Prompt tokens", "Cached", "Completion tokens", ...(hasCost ? ["Cost"] : [])];
  const figures = (some) => [
    ...COUNTS.map((name) => number(sum(some.map((one) => one[name])))),
    ...(hasCost ? [sum(some.map((one) => one.cost ?? 0)).toFixed(4)] : []),
  ];
  // They are in the order of their names, so that no row moves while it is read.
  const tenants = grouped(totals, (one) => one.tenant).map(([tenant, own]) => row(tenant, [tenant, ...figures(own)]));
  const models = totals.map((one) => row(`${one.tenant} ${one.model}`, [`${one.tenant}, ${one.model}`, ...figures([one])]));
  const byModel = make("details", make("summary", "By tenant and model"), table(["Tenant and model", ...headings.slice(1)], models));
  const content = totals.length ? [table(headings, tenants), byModel] : [make("small", "None yet")];
  const used = budgets.map(([tenant, share]) => `${tenant} ${percent(share)}`).join(", ");
  return make("article", make("h2", "Usage", make("small", `${day}, in UTC`)), ...content,
    used ? make("p", make("small", "Used of this month's budget: "), used) : "");
}

function show(status) {
  const parts = {
    warnings: status.warnings.map((text) => keyed(text, make("li", text))),
    totals: totals(status),
    routes: (status.routes ?? []).map((route) => routeCard(route, status.traffic)),
    models: status.models.map((model) => modelCard(model, status)),
    usage: status.usage ? [usageCard(status.usage, status.budgets ?? [])] : [],
    nodes: status.nodes.map((node) => nodeCard(node, status.replicas)),
  };
  for (const [id, children] of Object.entries(parts)) update(document.getElementById(id), children);
}

const STALE_SECONDS = 4;
let shownAt = null;
let problem = "";
let needsKey = false;

function showAge() {
  const age = shownAt === null ? 0 : Math.round((Date.now() - shownAt) / 1000);
  const isStale = Boolean(problem) || age > STALE_SECONDS;
  const ageText = shownAt === null ? "" : ` These figures are ${age} s old.`;
  const text = isStale ? `${problem || "The gateway is slow to answer."}${ageText} ` : shownAt === null ? "Loading" : "Live. Rates are the engines' own, over half a minute";
  const again = needsKey ? Object.assign(make("a", "Sign in again"), { href: "" }) : "";
  update(document.getElementById("link"), [...make("p", text, again).childNodes]);
  document.body.classList.toggle("stale", isStale);
}

async function refresh() {
  try {
    // Built from the origin, since fetch refuses a URL that has a password in it.
    const url = `${location.origin}${location.pathname.replace(/\/+$/, "")}.json`;
    const reply = await fetch(url, { signal: AbortSignal.timeout(5000) });
    needsKey = reply.status === 401 || reply.status === 403;
    if (reply.ok) {
      show(await reply.json());
      shownAt = Date.now();
    }
    problem = reply.ok ? "" : needsKey ? "Your key is no longer an admin's." : `The gateway answers with the error ${reply.status}.`;
  } catch {
    problem = "The gateway does not answer.";
  }
  showAge();
  // Another try would have the browser ask for a key every second.
  if (!needsKey) setTimeout(refresh, 1000);
}

setInterval(showAge, 1000);
refresh();
