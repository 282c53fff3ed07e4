
const byId = (id) => document.getElementById(id);
const facts = JSON.parse(byId("facts").textContent);
const { config, tokens, operations } = facts;
const chosen = { operation: 0, layer: 0, head: 0, position: tokens.length - 1 };
const PREDICTION_COLUMNS = 8;
const ACCENT = [29, 78, 216];

// Building blocks. Strings become text nodes, never markup.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const piece = (token) => element("span", { className: "piece" }, facts.pieces[token].replaceAll(" ", "␣"));
const cell = (...children) => element("td", {}, ...children);
const numberCell = (text) => element("td", { className: "number" }, text);
const bytesOf = (base64) => {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
};

const number = (value) => String(Number(value.toPrecision(3)));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const duration = (seconds) => (seconds < 1e-3 ? `${number(seconds * 1e6)} µs` : `${number(seconds * 1e3)} ms`);
const shapeOf = (operation) => `(${tokens.length}, ${operation.width})`;
const weightsOf = (operation) => operation.weights.map((w) => `${w.format} ${w.shape.join("×")}`).join(", ");

function bar(share) {
  const made = element("div", { className: "bar" });
  made.style.width = percent(share);
  return made;
}

function shade(target, strength) {
  target.style.background = `rgb(${ACCENT.join(" ")} / ${0.55 * strength})`; // any darker would hide the text
  return target;
}

function markOnly(parent, index) {
  [...parent.children].forEach((child, i) => child.setAttribute("aria-current", i === index));
}

function tokenButton(position, title, ...below) {
  return element("button", { title, onclick: () => choosePosition(position) }, piece(tokens[position]), ...below);
}

// Operations

function listOperations() {
  const slowest = Math.max(...operations.map((operation) => operation.seconds));
  const totals = new Map();
  operations.forEach((operation, index) => {
    const texts = [operation.name, operation.operation, weightsOf(operation), shapeOf(operation)];
    const numbers = [number(operation.low), number(operation.high), duration(operation.seconds)];
    const cells = [...texts.map((text) => cell(text)), ...numbers.map(numberCell), cell(bar(operation.seconds / slowest))];
    byId("operations").append(element("tr", { onclick: () => chooseOperation(index) }, ...cells));
    totals.set(operation.operation, (totals.get(operation.operation) ?? 0) + operation.seconds);
  });
  const total = [...totals.values()].reduce((sum, seconds) => sum + seconds);
  const shares = [...totals].sort((a, b) => b[1] - a[1]).map(([name, seconds]) => `${name} ${percent(seconds / total)}`);
  byId("time-shares").append(
    `${duration(total)} in all, with --threads ${facts.threads}: ${shares.join(", ")}. `,
    "A real step is quicker: it fuses operations, and computes a prompt's logits for the last token only.",
  );
  byId("source").append(...facts.source.map((line) => element("div", {}, line || " ")));
}

function chooseOperation(index) {
  chosen.operation = index = Math.max(0, Math.min(index, operations.length - 1));
  const operation = operations[index];
  const inputs = operation.inputs.map((name) => `${name} ${shapeOf(operations.find((other) => other.name === name))}`);
  const details = {
    Reads: inputs.join(", ") || "the batch",
    Weights: weightsOf(operation) || "none",
    Output: shapeOf(operation),
    Range: `${number(operation.low)} to ${number(operation.high)}`,
    Time: duration(operation.seconds),
  };
  byId("operation").value = index;
  byId("operation-number").value = `${index + 1} of ${operations.length}`;
  byId("operation-name").textContent = `${operation.name}: ${operation.operation}`;
  byId("formula").textContent = facts.formulas[operation.operation];
  byId("operation-facts").replaceChildren(
    ...Object.entries(details).flatMap(([label, text]) => [element("dt", {}, label), element("dd", {}, text)]),
  );
  markOnly(byId("source"), operation.line);
  markOnly(byId("operations"), index);
  plotRow(new Float32Array(bytesOf(operation.last_row).buffer));

  const frame = byId("operations-frame"), row = byId("operations").children[index];
  const offset = row.offsetTop - frame.scrollTop;
  if (offset < row.offsetHeight || offset > frame.clientHeight - row.offsetHeight) {
    frame.scrollTop = row.offsetTop - frame.clientHeight / 2;
  }
}

function plotRow(values) {
  const canvas = byId("row"), pen = canvas.getContext("2d");
  const largest = values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const middle = canvas.height / 2, step = canvas.width / values.length;
  pen.clearRect(0, 0, canvas.width, canvas.height);
  pen.fillStyle = `rgb(${ACCENT.join(" ")})`;
  values.forEach((value, i) => {
    pen.fillRect(Math.floor(i * step), middle, Math.max(step - 1, 2), (-value / (largest || 1)) * middle);
  });
  const first = [...values.slice(0, 5)].map(number).join(", ");
  byId("row-values").textContent = `The last token's ${values.length} values, within ±${number(largest)}: ${first}, …`;
}

// Attention

let levels = null; // the chosen layer's: each head's lower triangle, as 255 * sqrt(weight)
const triangle = (rows) => (rows * (rows + 1)) / 2;
const strengthAt = (head, row, column) => levels[head * triangle(tokens.length) + triangle(row) + column] / 255;

async function chooseLayer(layer) {
  chosen.layer = layer;
  const stream = new Blob([bytesOf(facts.attention[layer])]).stream().pipeThrough(new DecompressionStream("deflate"));
  const unpacked = new Uint8Array(await new Response(stream).arrayBuffer());
  if (layer !== chosen.layer) return; // the slider has moved on
  levels = unpacked;
  byId("layer").value = byId("layer-number").value = layer;
  byId("heads").querySelectorAll("canvas").forEach(drawMap);
  chooseHead(chosen.head);
}

function drawMap(canvas, head) {
  const count = (canvas.width = canvas.height = tokens.length);
  const image = new ImageData(count, count);
  for (let row = 0; row < count; row++) {
    for (let column = 0; column <= row; column++) {
      const at = 4 * (row * count + column);
      for (let channel = 0; channel < 3; channel++) image.data[at + channel] = ACCENT[channel];
      image.data[at + 3] = 255 * strengthAt(head, row, column);
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  canvas.style.imageRendering = count <= canvas.clientWidth ? "pixelated" : "auto"; // shrinking must lose no cell
}

function chooseHead(head) {
  chosen.head = head;
  markOnly(byId("heads"), head);
  if (levels) drawMap(byId("map"), head);
  showAttended();
}

function showAttended() {
  if (!levels) return;
  const { layer, head, position } = chosen;
  byId("map-row").style.top = `${(100 * position) / tokens.length}%`;
  byId("map-row").style.height = `${100 / tokens.length}%`;
  byId("attended-title").replaceChildren("What ", piece(tokens[position]), ` takes from, in head ${head} of layer ${layer}`);
  byId("attended").replaceChildren(
    ...tokens.slice(0, position + 1).map((_, column) => {
      const strength = strengthAt(head, position, column);
      return shade(tokenButton(column, percent(strength ** 2)), strength);
    }),
  );
}

function cellUnder(event) {
  const index = (offset) => Math.max(0, Math.min(Math.floor((offset / event.target.clientWidth) * tokens.length), tokens.length - 1));
  return [index(event.offsetY), index(event.offsetX)];
}

function describeCell(row, column) {
  const share = column > row ? "nothing" : percent(strengthAt(chosen.head, row, column) ** 2);
  byId("map-cell").replaceChildren(`Token ${row}, `, piece(tokens[row]), `, takes ${share} from token ${column}, `, piece(tokens[column]));
}

// Predictions

function nearbyPositions(title) {
  const first = Math.max(0, chosen.position + 1 - PREDICTION_COLUMNS);
  const positions = [...tokens.keys()].slice(first, first + PREDICTION_COLUMNS);
  const header = element("tr", {}, element("th", {}, title), ...positions.map((at) => element("th", {}, piece(tokens[at]))));
  markOnly(header, chosen.position - first + 1);
  return [positions, header];
}

function showPredictions() {
  const [positions, header] = nearbyPositions("after");
  const rows = facts.predictions.map((choices, layer) => {
    const cells = positions.map((at) => {
      const [token, probability] = choices[at];
      const className = token === facts.candidates[at][0][0] ? "final" : "";
      return shade(element("td", { className, title: percent(probability) }, piece(token)), probability);
    });
    return element("tr", {}, element("th", {}, `layer ${layer}`), ...cells);
  });
  byId("predictions").replaceChildren(header, ...rows);
}

function showCandidates() {
  const { position } = chosen;
  byId("candidates-title").replaceChildren("The softmax of the logits after ", piece(tokens[position]), ", before any sampling option.");
  byId("candidates").replaceChildren(
    ...facts.candidates[position].map(([token, probability]) =>
      element("tr", {}, numberCell(String(token)), cell(piece(token)), numberCell(percent(probability)), cell(bar(probability))),
    ),
  );
}

function showExperts() {
  const [positions, header] = nearbyPositions("token");
  const rows = facts.experts.map(({ layer, chosen: numbers, weights }) => {
    const expert = (at, rank) =>
      shade(element("span", { className: "expert", title: percent(weights[at][rank]) }, String(numbers[at][rank])), weights[at][rank]);
    const cells = positions.map((at) => cell(...numbers[at].map((_, rank) => expert(at, rank))));
    return element("tr", {}, element("th", {}, `layer ${layer}`), ...cells);
  });
  byId("experts").replaceChildren(header, ...rows);
  byId("experts-section").hidden = !rows.length;
}

function choosePosition(position) {
  chosen.position = byId("position").value = byId("position-number").value = position;
  markOnly(byId("tokens"), position);
  showAttended();
  showPredictions();
  showCandidates();
  showExperts();
}

// Putting it together

function slider(id, count, choose) {
  Object.assign(byId(id), { max: count - 1, oninput: (event) => choose(event.target.valueAsNumber) });
}

document.title = `${facts.model}: llamapy trace`;
byId("model").textContent = facts.model;
byId("summary").textContent =
  `${config.n_layers} layers of width ${config.dim}, ${config.n_heads} heads, ${config.n_kv_heads} key-value heads, ` +
  `a vocabulary of ${config.vocab_size}. In a token, ␣ is a space.`;
byId("tokens").append(...tokens.map((token, at) => tokenButton(at, `token ${at}`, element("small", {}, String(token)))));
for (let head = 0; head < config.n_heads; head++) {
  byId("heads").append(element("button", { onclick: () => chooseHead(head) }, element("canvas", {}), `head ${head}`));
}
slider("operation", operations.length, chooseOperation);
slider("layer", config.n_layers, chooseLayer);
slider("position", tokens.length, choosePosition);
byId("previous").onclick = () => chooseOperation(chosen.operation - 1);
byId("next").onclick = () => chooseOperation(chosen.operation + 1);
byId("map").onmousemove = (event) => levels && describeCell(...cellUnder(event));
byId("map").onclick = (event) => choosePosition(cellUnder(event)[0]);

listOperations();
chooseOperation(0);
choosePosition(chosen.position);
await chooseLayer(0);
