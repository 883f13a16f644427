// Draws /cluster once a second. Whatever a worker or a model says only ever becomes a text node.
const { element, format } = millrace;
const byId = (id) => document.getElementById(id);
// Relative to the page, but without any user name and password in its address, which fetch refuses.
const route = (path) => new URL(path, location.origin + location.pathname);

(() => {
  const HISTORY_S = 120;
  const history = [];
  const shown = new Map();

  const duration = (s) => (typeof s !== "number" ? "–" : s < 1 ? `${format(Math.round(1e5 * s) / 100)} ms` : `${format(s)} s`);
  const size = (bytes) => (!bytes ? "–" : bytes < 1e9 ? `${format(bytes / 1e6)} MB` : `${format(bytes / 1e9)} GB`);
  const percent = (part, whole) => (whole > 0 ? Math.round((100 * part) / whole) : 0);
  const share = (ratio) => (typeof ratio === "number" ? `${percent(ratio, 1)}%` : "–");

  // Redrawing would lose a selection, so it happens only on a change.
  function onChange(id, data, redraw) {
    const key = JSON.stringify(data);
    if (shown.get(id) !== key) redraw(byId(id));
    shown.set(id, key);
  }

  const draw = (id, section) => onChange(id, section, (target) => {
    const focused = target.contains(document.activeElement);
    millrace.draw(target, section);
    if (focused) target.querySelector("[tabindex]")?.focus({ preventScroll: true });
  });
  const write = (id, text) => onChange(id, text, (target) => target.replaceChildren(text));

  // Machines that pass tokens to each other form a pipeline.
  function inPipelines({ nodes, links }) {
    const numbers = new Map(nodes.map((node, i) => [node.name, i]));
    for (const link of links.filter(({ from, to }) => numbers.has(from) && numbers.has(to))) {
      const [kept, merged] = [numbers.get(link.from), numbers.get(link.to)];
      for (const [name, number] of numbers) if (number === merged) numbers.set(name, kept);
    }
    const leader = (node) => (node.group ? nodes.find((other) => other.group === node.group) : node);
    return nodes.map((node) => ({ ...node, pipeline: node.layers ? numbers.get(leader(node).name) : nodes.length }))
      .sort((a, b) => a.pipeline - b.pipeline || (a.layers?.[0] ?? 0) - (b.layers?.[0] ?? 0));
  }

  function drawSummary({ measured, predicted, latency, requests, nodes, cache_hit_rate: hits }) {
    const timing = (label, times) => ({ label, value: duration(times?.mean), note: times ? `mean; 95% within ${duration(times.p95)}` : "" });
    draw("summary", { kind: "tiles", tiles: [
      { label: "Tokens/s now", value: measured?.decode_tokens_per_s, note: "decoded" },
      { label: "Tokens/s predicted", value: predicted?.current_load_tokens_per_s,
        note: `for this load; ${Math.round(predicted?.decode_tokens_per_s ?? 0)} at full load` },
      timing("First token", latency.ttft_s),
      timing("Between tokens", latency.token_gap_s),
      { label: "Requests running", value: requests.running, note: `${requests.waiting} waiting, ${requests.resumed} resumed` },
      { label: "Cache hits", value: share(hits), note: "of prompt tokens" },
      { label: "Machines serving", value: nodes.filter((node) => node.state === "serving").length, note: `of ${nodes.length} joined` },
    ] });
    const points = (key, rate) => history.map((past) => [past.time - history.at(-1).time, past.cluster[key]?.[rate]]);
    draw("speed", { kind: "lines", x_label: "seconds", y_label: "decode tokens/s", series: [
      { name: "measured", points: points("measured", "decode_tokens_per_s") },
      { name: "predicted for this load", points: points("predicted", "current_load_tokens_per_s") }] });
  }

  function drawHour({ history: hour }) {
    const lines = (id, label, key) => draw(id, { kind: "lines", x_label: "minutes", y_label: label,
      series: [{ name: label, points: hour.map((point) => [(point.time - hour.at(-1).time) / 60, point[key]]) }] });
    lines("hour-speed", "decode tokens/s", "tokens_per_s");
    lines("hour-requests", "open requests", "requests");
  }

  function drawPlacement(cluster, nodes) {
    const note = (node) => (node.state !== "serving" ? node.state :
      [node.group && `group ${node.group}`, node.bottleneck && "bottleneck"].filter(Boolean).join(", "));
    draw("layers", { kind: "layers", layers: cluster.layers,
      nodes: nodes.map((node) => ({ name: node.name, layers: node.layers, pipeline: node.pipeline, note: note(node) })) });
    // On a phone it scrolls sideways, since names cut short may all look alike.
    const lanes = new Set(nodes.filter((node) => node.layers).map((node) => node.pipeline));
    byId("flow").style.minWidth = `${130 * lanes.size}px`;
    draw("flow", { kind: "flow", cut_label: "bottleneck",
      nodes: nodes.map(({ name, layers, pipeline, tokens_per_s, bottleneck }) =>
        ({ name, layers, pipeline, flow_tokens_per_s: tokens_per_s, in_min_cut: bottleneck })),
      edges: cluster.links.map(({ from, to, tokens_per_s, bottleneck }) =>
        ({ from, to, flow_tokens_per_s: tokens_per_s, in_min_cut: bottleneck })) });
  }

  function drawUse(nodes) {
    const stages = nodes.filter((node) => node.layers);
    const span = history.at(-1).time - history[0].time;
    const earlier = new Map(span < 5 ? [] : history[0].cluster.nodes.map((node) => [node.name, node]));
    const shares = (node) => {
      const start = earlier.get(node.name)?.busy_s <= node.busy_s ? earlier.get(node.name) : {};
      const times = ["busy_s", "harvested_s", "idle_s"].map((key) => Math.max(0, node[key] - (start[key] ?? 0)));
      return times.map((time) => percent(time, times[0] + times[1] + times[2]));
    };
    write("window", span < 5 ? "Since each machine joined." : `In the last ${Math.round(span)} seconds.`);
    draw("time", { kind: "bars", unit: "%", max: 100, series: ["busy", "harvested", "idle"],
      bars: stages.map((node) => ({ label: node.name, values: shares(node) })) });
    draw("kv", { kind: "bars", unit: "%", max: 100, bars: stages.map(({ name, kv_blocks_used: used, kv_blocks: all }) =>
      ({ label: name, value: percent(used, all), note: `${format(used)} of ${format(all)}` })) });
  }

  const table = (id, columns, rows, otherwise) =>
    draw(id, rows.length ? { kind: "table", columns, rows } : { kind: "text", lines: [otherwise] });
  const keyName = (name) => name || "(no name)";

  function drawConversations({ requests }, nodes) {
    const { computed_tokens: computed = 0, cached_tokens: cached = 0, restored_tokens: restored = 0, fetched_tokens: fetched = 0 } = requests;
    const tiers = [["memory", cached - restored - fetched], ["own disk", restored], ["another machine", fetched], ["computed", computed]];
    draw("tiers", { kind: "bars", unit: "%", max: 100,
      bars: tiers.map(([label, tokens]) => ({ label, value: percent(tokens, cached + computed), note: `${format(tokens)} tokens` })) });
    table("stores", ["Machine", "Stored", "Limit"],
      nodes.filter((node) => node.store_limit_bytes).map((node) => [node.name, size(node.stored_bytes), size(node.store_limit_bytes)]),
      "No machine stores conversations.");
  }

  // Rows are kept from one second to the next, so that a button is not replaced while it is being pressed.
  const requestRows = new Map();
  const requestTable = element("tbody", "");
  const MOST_REQUESTS = 50;

  function rowFor({ id }) {
    const button = element("button", "", "Cancel");
    button.addEventListener("click", async () => {
      button.disabled = true;
      await fetch(route(`requests/${encodeURIComponent(id)}`), { method: "DELETE" }).catch(() => {});
      refresh();
    });
    const cells = Array.from({ length: 7 }, () => element("td", ""));
    const bar = element("progress", "");
    bar.setAttribute("aria-label", "Progress through the prompt");
    const row = element("tr", "", cells.slice(0, 4), element("td", "", bar), cells.slice(4), element("td", "", button));
    return { row, cells, bar };
  }

  function drawRequests({ requests }) {
    const listed = [...requests.filter((one) => !one.batch), ...requests.filter((one) => one.batch)].slice(0, MOST_REQUESTS);
    onChange("requests", listed.length > 0, (target) => {
      const columns = ["Request", "Key", "Model", "State", "Prompt", "Tokens done", "Time left", "Output", ""];
      const head = element("thead", "", element("tr", "", columns.map((name) => element("th", "", name))));
      const box = element("div", "scroll", element("table", "", head, requestTable));
      box.tabIndex = 0;
      target.replaceChildren(listed.length ? box : "No request is open.");
    });
    for (const [id, { row }] of requestRows) {
      if (listed.some((one) => one.id === id)) continue;
      row.remove();
      requestRows.delete(id);
    }
    for (const request of listed) {
      if (!requestRows.has(request.id)) requestTable.append(requestRows.set(request.id, rowFor(request)).get(request.id).row);
      const { cells, bar } = requestRows.get(request.id);
      Object.assign(bar, { max: request.prompt_tokens, value: request.prompt_tokens_done });
      const texts = [request.id, keyName(request.key), request.model, request.state + (request.batch ? " (batch)" : ""),
        `${request.prompt_tokens_done} of ${request.prompt_tokens}`, duration(request.prompt_left_s), `${request.output_tokens}`];
      texts.forEach((text, i) => cells[i].textContent === text || (cells[i].textContent = text));
    }
    write("more-requests", requests.length > listed.length ? `And ${requests.length - listed.length} more.` : "");
  }

  function drawPool({ models, nodes, absent, batches, keys }) {
    byId("absent-card").hidden = !absent.length;
    table("absent", ["Machine", "State", "Since", "Cause"],
      absent.map(({ name, state, since, reason }) => [name, state, new Date(1000 * since).toLocaleTimeString(), reason]), "");
    table("models", ["Model", "Kind", "State", "Context", "Cache hits", "Machines", "Running", "Waiting", "Tokens/s"],
      models.map((one) => [one.model, one.kind, [one.state, one.detail].filter(Boolean).join(": "), `${one.context ?? "–"}`, share(one.cache_hit_rate),
        one.workers.length > 6 ? one.workers.length : one.workers.join(", "),
        one.requests?.running, one.requests?.waiting, one.measured?.decode_tokens_per_s ?? "–"]));
    const names = models.map((one) => one.model);
    onChange("shown", names, (select) => {
      const chosen = select.value;
      select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
    });
    byId("choose").hidden = names.length < 2;

    const fetching = nodes.filter((node) => node.transfer);
    byId("transfers-card").hidden = !fetching.length;
    table("transfers", ["Machine", "Model", "From", "Done", "Bytes a second", "Time left"],
      fetching.map(({ name, model, transfer }) => [name, model, transfer.source,
        `${percent(transfer.done_bytes, transfer.total_bytes)}% of ${size(transfer.total_bytes)}`, size(transfer.bytes_per_s), duration(transfer.left_s)]), "");
    table("batches", ["Batch", "Key", "Model", "State", "Answered", "Failed", "Lines"],
      batches.map(({ id, key, model, status, request_counts: counts }) => [id, keyName(key), model, status, counts.completed, counts.failed, counts.total]),
      "None. `millrace batch` runs a file of requests in the idle time.");
    table("keys", ["Key", "Requests", "Prompt tokens", "Reply tokens", "Of those, in batches"],
      keys.map((key) => [keyName(key.name), key.requests, key.prompt_tokens, key.completion_tokens, key.batch_tokens]), "No request has ended yet.");
  }

  function drawTables({ links, events }, nodes) {
    table("machines", ["Name", "State", "Device", "Kernels", "Threads", "Memory", "Weights", "Tokens"],
      nodes.map((node) => [node.name, [node.state, node.reason].filter(Boolean).join(": "), node.device, node.kernels, node.threads,
        size(node.memory_bytes), size(node.weight_bytes), node.tokens_processed]), "No worker has joined.");
    table("links", ["From", "To", "Tokens/s now", "Tokens/s planned", "Latency", "Bytes a second", "Note"],
      links.map((link) => [link.from ?? "coordinator", link.to ?? "coordinator", link.tokens_per_s, link.flow_tokens_per_s,
        duration(link.latency_s), size(link.bytes_per_s), link.bottleneck ? "bottleneck" : ""]), "There is no route yet.");
    table("tasks", ["Task", "Machine", "State", "Steps"],
      nodes.flatMap((node) => (node.side_tasks ?? []).map((task) => [task.name, node.name, task.state, task.steps])),
      "None. A worker started with --harvest runs them while it waits.");

    const line = ({ time, kind, worker, detail }) => element("p", ["lost", "refused", "failed"].includes(kind) ? "alert" : "",
      element("time", "", new Date(1000 * time).toLocaleTimeString()),
      [[worker, kind].filter(Boolean).join(" "), detail].filter(Boolean).join(": "));
    onChange("events", events, (target) => target.replaceChildren(...events.map(line).reverse()));
  }

  function showState(text, className) {
    write("state", text);
    byId("state").className = className;
  }

  function show(cluster) {
    if (history.at(-1)?.cluster.model !== cluster.model) history.length = 0;
    byId("chat-card").hidden = cluster.kind !== "language";
    const time = performance.now() / 1000;
    history.push({ time, cluster });
    while (time - history[0].time > HISTORY_S) history.shift();

    document.title = `Millrace: ${cluster.state}`;
    write("model", cluster.model);
    showState([cluster.state, cluster.detail].filter(Boolean).join(": "), { serving: "serving", unavailable: "alert" }[cluster.state] ?? "");
    write("join", cluster.join_command);
    byId("loopback").hidden = !/ (127\.|localhost|\[::1\])/.test(cluster.join_command);
    const nodes = inPipelines(cluster);
    drawSummary(cluster);
    drawHour(cluster);
    drawPlacement(cluster, nodes);
    drawUse(nodes);
    drawConversations(cluster, nodes);
    drawTables(cluster, nodes);
  }

  async function load(path) {
    const response = await fetch(route(path), { signal: AbortSignal.timeout(5000) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    return response.json();
  }

  async function refresh() {
    let cluster = null;
    try {
      const pool = await load("cluster");
      drawPool(pool);
      drawRequests(await load("requests"));
      cluster = pool.models.length > 1 ? await load(`cluster?${new URLSearchParams({ model: byId("shown").value })}`) : pool;
    } catch (error) {
      showState(`The server does not answer (${error.message}). These figures are old.`, "alert");
    }
    document.querySelector("main").classList.toggle("stale", !cluster);
    if (cluster) show(cluster);
  }

  async function refreshForever() {
    try {
      if (!document.hidden) await refresh();
    } finally {
      setTimeout(refreshForever, 1000);
    }
  }

  byId("shown").addEventListener("change", refresh);
  refreshForever();
})();
