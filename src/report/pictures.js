// Millrace's pictures. millrace.draw(element, section) replaces the element's content with one of these:
//
//   {kind: "tiles",    tiles: [{label, value, note?}]}
//   {kind: "text",     lines: [string]}
//   {kind: "table",    columns: [string], rows: [[string | number | null]]}
//   {kind: "layers",   layers: count, nodes: [{name, layers: [begin, end] | null, type?, pipeline?, note?, alert?}]}
//   {kind: "flow",     nodes: [{name, layers, type?, pipeline?, flow_tokens_per_s?, capacity_tokens_per_s?,
//                               in_min_cut?}],
//                      edges: [{from, to, flow_tokens_per_s, in_min_cut?}], cut_label?}    null is the coordinator
//   {kind: "bars",     unit?, max?, series?: [string], bars: [{label, value | values: [number], note?, muted?}]}
//   {kind: "lines",    x_label?, y_label?, y_max?, series: [{name, points: [[x, y]]}]}
//   {kind: "timeline", unit?, series?: [string], rows: [{label, spans: [[begin, end, series name]]}]}
//
// A series called "idle" is grey. Strings only ever become text nodes, so no name can turn into markup.
"use strict";
const millrace = (() => {
  function element(tag, className, ...children) {
    const node = document.createElement(tag);
    if (className) node.className = className;
    for (const child of children.flat(2)) if (child !== null && child !== undefined) node.append(child);
    return node;
  }

  function svg(tag, attributes, ...children) {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    for (const child of children.flat(2)) node.append(child);
    return node;
  }

  function styled(node, style, title) {
    Object.assign(node.style, style);
    if (title) node.title = title;
    return node;
  }

  function format(value) {
    if (typeof value !== "number") return value ?? "–";
    const digits = Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
    return value.toLocaleString("en-US", digits);
  }

  const percent = (share) => `${100 * share}%`;
  const largest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
  const smallest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  const nothing = () => element("p", "note", "Nothing to show yet.");
  const clip = (text, length) => (text.length > length ? `${text.slice(0, Math.max(1, length - 1))}…` : text);
  const rangeText = ([begin, end]) => (end - begin === 1 ? `${begin}` : `${begin}–${end - 1}`);

  function palette(names) {
    const distinct = [...new Set(names)];
    const coloured = distinct.filter((name) => name !== "idle");
    const colour = (name) => (name === "idle" ? "var(--idle)" : `var(--c${Math.max(0, coloured.indexOf(name)) % 8})`);
    const key = (name, background) => element("span", "", styled(element("i"), { background }), name);
    const legend = (...extras) =>
      element("div", "legend", distinct.filter(Boolean).map((name) => key(name, colour(name))),
        extras.map((name) => key(name, "var(--alert)")));
    return { colour, legend };
  }

  // Round values between low and high, about `count` of them.
  function ticks(low, high, count, leastStep = 0) {
    const rough = (high - low || 1) / Math.max(count, 2);
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = Math.max(leastStep, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999));
    const first = Math.ceil(low / step);
    return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, i) => (first + i) * step);
  }

  // A label, a track with coloured pieces [from, to, colour, tooltip] in shares of its length, and a remark.
  function row(label, pieces, remark, labelClass = "") {
    const piece = ([from, to, background, title]) =>
      styled(element("div"), { left: percent(from), width: percent(to - from), background }, title);
    return [styled(element("span", labelClass, label), {}, label), element("div", "track", pieces.map(piece)),
      styled(element("span", "note", remark), {}, remark)];
  }

  function axis(low, high, width, unit, leastStep) {
    const label = (value) => styled(element("span", "", format(value)), { left: percent((value - low) / (high - low || 1)) });
    return [element("span", "note", unit), element("div", "ticks", ticks(low, high, width / 130, leastStep).map(label)),
      element("span")];
  }

  function inPipelineOrder(nodes) {
    const key = (node) => (node.layers ? [node.pipeline ?? 0, ...node.layers] : [1e9, 0, 0]);
    return [...nodes].sort((a, b) => key(a).map((value, i) => value - key(b)[i]).find(Boolean) ?? 0);
  }

  function tiles({ tiles: items }) {
    return element("div", "tiles", items.map(({ label, value, note }) =>
      element("div", "", element("span", "note", label), element("strong", "", format(value)), element("span", "note", note))));
  }

  const text = ({ lines: items }) => element("div", "", items.map((line) => element("p", "", line)));

  function table({ columns, rows }) {
    const align = columns.map((_, i) => (rows.some((cells) => typeof cells[i] === "number") ? "number" : ""));
    const line = (tag, cells) => element("tr", "", cells.map((cell, i) => element(tag, align[i], format(cell))));
    const box = element("div", "scroll", element("table", "", element("thead", "", line("th", columns)),
      element("tbody", "", rows.map((cells) => line("td", cells)))));
    box.tabIndex = 0;
    return box;
  }

  function layers({ layers: count, nodes }, width) {
    if (!nodes.length) return nothing();
    const { colour, legend } = palette(nodes.map((node) => node.type));
    const rows = inPipelineOrder(nodes).map((node, i, all) => {
      const held = node.layers ? rangeText(node.layers) : "";
      const fill = node.alert ? "var(--alert)" : colour(node.type);
      const pieces = node.layers ? [[node.layers[0] / count, node.layers[1] / count, fill, `layers ${held}`]] : [];
      const remark = [held, node.note].filter(Boolean).join(" · ") || "unused";
      const gap = i > 0 && node.pipeline !== all[i - 1].pipeline ? [element("div", "gap")] : [];
      return [...gap, ...row(node.name, pieces, remark, node.alert ? "alert" : "")];
    });
    return element("div", "", element("div", "rows", rows, axis(0, count, width, "layer", 1)), legend());
  }

  // Gives each machine a level below all that feed it, and each pipeline a lane wide enough for its replicas.
  function arrange(nodes, edges) {
    const spots = new Map(nodes.map((node) => [node.name, { node, level: 1 }]));
    for (const spot of [...spots.values()].sort((a, b) => a.node.layers[1] - b.node.layers[1])) {
      const feeders = edges.filter((edge) => edge.to === spot.node.name && edge.from !== null);
      spot.level = 1 + largest([0, ...feeders.map((edge) => spots.get(edge.from).level)]);
    }
    let columns = 0;
    for (const pipeline of new Set(nodes.map((node) => node.pipeline))) {
      const lane = [...spots.values()].filter((spot) => spot.node.pipeline === pipeline);
      const peers = (spot) => lane.filter((other) => other.level === spot.level);
      const breadth = largest(lane.map((spot) => peers(spot).length));
      for (const spot of lane) spot.column = columns + (breadth * (peers(spot).indexOf(spot) + 0.5)) / peers(spot).length;
      columns += breadth;
    }
    return { spots, columns, levels: largest([...spots.values()].map((spot) => spot.level)) + 2 };
  }

  function flow(section, available) {
    const nodes = inPipelineOrder(section.nodes.filter((node) => node.layers));
    if (!nodes.length) return nothing();
    const known = new Set([null, ...nodes.map((node) => node.name)]);
    const edges = section.edges.map((edge) => ({ ...edge, from: edge.from ?? null, to: edge.to ?? null }))
      .filter((edge) => known.has(edge.from) && known.has(edge.to));
    const { spots, columns, levels } = arrange(nodes, edges);
    const { colour, legend } = palette(section.nodes.map((node) => node.type));
    const pitch = Math.min(290, Math.max(84, Math.floor(available / columns)));
    const [width, boxWidth, roomy] = [pitch * columns, pitch - 14, pitch >= 220];
    const boxHeight = roomy ? 24 : 36;
    const step = boxHeight + (columns > 1 ? 18 : 12);
    const at = (name, level) =>
      (name === null ? [width / 2, level * step] : [spots.get(name).column * pitch, spots.get(name).level * step]);
    const busiest = largest([1e-9, ...edges.map((edge) => edge.flow_tokens_per_s ?? 0)]);
    const wire = (edge) => {
      const [[x1, top], [x2, y2]] = [at(edge.from, 0), at(edge.to, levels - 1)];
      const [y1, bend] = [top + boxHeight, y2 - step + boxHeight];
      const rate = edge.flow_tokens_per_s ?? 0;
      return svg("path", {
        class: edge.in_min_cut ? "wire cut" : "wire",
        "stroke-width": 1 + (5 * rate) / busiest,
        d: `M${x1},${y1} V${Math.max(y1, bend)} C${x1},${y2} ${x2},${bend} ${x2},${y2}`,
      }, svg("title", {}, `${edge.from ?? "coordinator"} → ${edge.to ?? "coordinator"}: ${format(rate)} tokens/s`));
    };
    const box = ({ node }) => {
      const [centre, y] = at(node.name);
      const x = centre - boxWidth / 2;
      const rates = [node.flow_tokens_per_s, node.capacity_tokens_per_s].filter((rate) => typeof rate === "number");
      const load = rates.length === 2 && rates[1] > 0 ? Math.min(1, rates[0] / rates[1]) : 1;
      const detail = (pitch >= 120 ? rates : rates.slice(0, 1)).map(format).join(" of ");
      const room = Math.floor((boxWidth - 12) / 7) - (roomy ? detail.length : 0);
      return svg("g", {},
        svg("title", {}, `${node.name}, layers ${rangeText(node.layers)}: ${rates.map(format).join(" of ")} tokens/s`),
        svg("rect", { class: node.in_min_cut ? "box cut" : "box", x, y, width: boxWidth, height: boxHeight, rx: 4 }),
        svg("rect", { x: x + 2, y: y + boxHeight - 5, width: (boxWidth - 4) * load, height: 3, fill: colour(node.type) }),
        svg("text", { x: x + 6, y: y + 14, "font-weight": 600 }, clip(node.name, room)),
        svg("text", roomy ? { class: "faint", x: x + boxWidth - 6, y: y + 14, "text-anchor": "end" }
          : { class: "faint", x: x + 6, y: y + 27 }, detail));
    };
    const coordinator = (y) => svg("text", { class: "faint", x: width / 2, y, "text-anchor": "middle" }, "coordinator");
    const height = (levels - 1) * step + 18;
    const top = boxHeight - 18;
    const picture = svg("svg", { class: "picture", width, height: height - top, viewBox: `0 ${top} ${width} ${height - top}`,
      role: "img", "aria-label": "Flow of tokens between machines" },
    edges.map(wire), [...spots.values()].map(box), coordinator(boxHeight - 5), coordinator(height - 4));
    const cut = [...nodes, ...edges].some((part) => part.in_min_cut) ? [section.cut_label ?? "min cut"] : [];
    return element("div", "", element("div", "scroll", picture), legend(...cut));
  }

  function bars({ bars: items, series = [], unit = "", max }) {
    if (!items.length) return nothing();
    const { colour, legend } = palette(series);
    const parts = (bar) => bar.values ?? (typeof bar.value === "number" ? [bar.value] : []);
    const scale = max ?? largest([1e-12, ...items.map((bar) => sum(parts(bar)))]);
    const rows = items.map((bar) => {
      const pieces = parts(bar).map((value, i, all) => {
        const before = sum(all.slice(0, i));
        return [before / scale, (before + value) / scale, bar.muted ? "var(--c7)" : colour(series[i]),
          `${series[i] ?? bar.label}: ${format(value)} ${unit}`];
      }).filter(([from, to]) => to > from);
      return row(bar.label, pieces, bar.note ?? `${parts(bar).map(format).join(" / ")} ${unit}`, "wraps");
    });
    return element("div", "", element("div", "rows", rows), legend());
  }

  function lines({ series, x_label: xLabel = "", y_label: yLabel = "", y_max: yMax }, width) {
    const valid = (one) => one.points.filter(([x, y]) => Number.isFinite(x) && Number.isFinite(y));
    const points = series.flatMap(valid);
    if (!points.length) return nothing();
    const { colour, legend } = palette(series.map((one) => one.name));
    const [height, left, right, top, bottom] = [220, 52, 16, 22, 36];
    const [low, high] = [smallest(points.map(([x]) => x)), largest(points.map(([x]) => x))];
    const ceiling = yMax ?? (largest(points.map(([, y]) => y)) * 1.05 || 1);
    const px = (x) => left + ((x - low) / (high - low || 1)) * (width - left - right);
    const py = (y) => height - bottom - (y / ceiling) * (height - top - bottom);
    const label = (x, y, anchor, content) => svg("text", { class: "faint", x, y, "text-anchor": anchor }, content);
    const curve = (one) => svg("polyline", {
      fill: "none", stroke: colour(one.name), "stroke-width": 2, "stroke-linejoin": "round", "stroke-linecap": "round",
      points: valid(one).flatMap((point, _, all) => (all.length === 1 ? [point, point] : [point]))
        .map(([x, y]) => `${px(x)},${py(y)}`).join(" "),
    }, svg("title", {}, one.name));
    return element("div", "", svg("svg", { class: "picture", width, height, role: "img", "aria-label": `${yLabel} by ${xLabel}` },
      ticks(0, ceiling, 5).map((y) => [svg("line", { class: "grid", x1: left, x2: width - right, y1: py(y), y2: py(y) }),
        label(left - 6, py(y) + 4, "end", format(y))]),
      ticks(low, high, width / 80).map((x) => label(px(x), height - bottom + 15, "middle", format(x))),
      label(0, 11, "start", yLabel), label(width - right, height - 4, "end", xLabel), series.map(curve)), legend());
  }

  function timeline({ rows, series = [], unit = "s" }, width) {
    const spans = rows.flatMap((one) => one.spans);
    if (!spans.length) return nothing();
    const { colour, legend } = palette([...series, ...spans.map((span) => span[2])]);
    const [low, high] = [smallest(spans.map((span) => span[0])), largest(spans.map((span) => span[1]))];
    const share = (time) => (time - low) / (high - low || 1);
    const piece = ([begin, end, name]) => [share(begin), share(end), colour(name), `${name}: ${format(end - begin)} ${unit}`];
    return element("div", "", element("div", "rows", rows.map((one) => row(one.label, one.spans.map(piece), "")),
      axis(low, high, width, unit)), legend());
  }

  const kinds = { tiles, text, table, layers, flow, bars, lines, timeline };
  const drawn = new WeakMap();
  const resizes = new ResizeObserver((entries) => requestAnimationFrame(() => {
    for (const { target } of entries) {
      if (drawn.get(target).width !== target.clientWidth) draw(target, drawn.get(target).section);
    }
  }));

  // The element should have no padding. It is drawn again whenever its width changes.
  function draw(target, section) {
    const scrolled = target.querySelector(".scroll")?.scrollLeft;
    drawn.set(target, { section, width: target.clientWidth });
    target.replaceChildren(kinds[section.kind](section, target.clientWidth || 600));
    if (scrolled) target.querySelector(".scroll")?.scrollTo(scrolled, 0);
    resizes.observe(target);
  }

  function page(root, { title, subtitle, sections }) {
    document.title = title;
    root.replaceChildren(element("h1", "", title), element("p", "note", subtitle));
    for (const section of sections) {
      const body = element("div");
      root.append(element("section", "card", section.title ? element("h2", "", section.title) : null,
        section.note ? element("p", "note", section.note) : null, body));
      draw(body, section);
    }
  }

  return { draw, page, element, format };
})();
