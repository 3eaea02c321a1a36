// Callers' text reaches the page only as text nodes, and a snippet only inside quotes.

const byId = (id) => document.getElementById(id);
const route = (path) => new URL(path, location.origin + location.pathname).href;
const SHOWN_OPTIONS = 12;
const page = { file: null, marks: [], needsKey: false, nextFrame: 0 };

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function say(text, isError = false) {
  Object.assign(byId("status"), { textContent: text, className: isError ? "error" : "" });
}

// The request

const mediaField = (file) => (file.type.startsWith("video/") || /\.(mkv|mov)$/i.test(file.name) ? "videos" : "images");

/** The typed JSON is sent as it stands: parsing it would reorder numeric keys, and order reaches the prompt. */
function fieldsText() {
  const [state, questions] = [byId("state").value, byId("questions").value];
  try {
    JSON.parse(questions);
  } catch (error) {
    throw new Error(`The questions are not valid JSON: ${error.message}`);
  }
  let isStructured = false;
  try {
    isStructured = JSON.parse(state) instanceof Object;
  } catch {
    // It is plain text.
  }
  return `"state": ${isStructured ? state : JSON.stringify(state)},\n"questions": ${questions}`;
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function ask() {
  const file = page.file;
  const media = file ? `, "${mediaField(file)}": ["${await dataUrl(file)}"]` : "";
  const body = `{${fieldsText()}${media}}`;
  say("Asking…");
  const started = performance.now();
  const headers = { "Content-Type": "application/json" };
  const reply = await fetch(route("v1/systemone"), { method: "POST", headers, body });
  const response = await reply.json();
  if (!reply.ok) throw new Error(response.question ? `${response.question}: ${response.message}` : response.message);
  say(`${response.usage.input_tokens} tokens in ${Math.round(performance.now() - started)} ms`);
  show(Object.entries(response.answers));
}

// The answers

function bar(label, value) {
  const level = Object.assign(element("progress", ""), { value, ariaLabel: label });
  return element("div", "bar", element("span", "", label), level, element("span", "", `${(100 * value).toFixed(1)}%`));
}

/** An answer's verdict, and its bars. */
function details(answer) {
  const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const options = Object.entries(answer.probabilities ?? {});
  switch (answer.type) {
    case "noul":
      return [answer.noul > 0.5 ? "yes" : "no", [bar("yes", answer.noul), bar("no", 1 - answer.noul)]];
    case "choice":
      options.sort((a, b) => b[1] - a[1]);
      return [answer.choice ?? "None of the above", options.slice(0, SHOWN_OPTIONS).map(([key, p]) => bar(key, p))];
    case "score": {
      const bars = options.map(([level, p]) => bar(asText(answer.legend[level]), p));
      return [`${answer.score.toFixed(2)} of ${options.length - 1}`, bars];
    }
    case "box":
      return ["time" in answer ? `box at ${answer.time} s` : "box", [bar("confidence", answer.confidence)]];
    default:
      return ["track", answer.track.map((moment) => bar(`visible at ${moment.time.toFixed(1)} s`, moment.visible))];
  }
}

function show(answers) {
  const cards = answers.map(([name, answer]) => {
    const [verdict, bars] = details(answer);
    const heading = element("h2", "", element("span", "", name), element("span", "", verdict));
    return element("article", "", heading, ...bars);
  });
  byId("answers").replaceChildren(...cards);
  page.marks = answers.flatMap(([name, answer]) => (answer.track || answer.box ? [{ name, ...answer }] : []));
  drawBoxes();
}

function drawBoxes() {
  const video = byId("stage").querySelector("video");
  const away = (moment) => Math.abs((moment.time ?? 0) - (video?.currentTime ?? 0));
  const frames = page.marks.flatMap((mark) => {
    const moment = mark.track?.reduce((best, each) => (away(each) < away(best) ? each : best)) ?? mark;
    if (mark.track ? moment.visible < 0.5 : away(moment) > 0.5) return [];
    const { top, bottom, left, right } = moment.box;
    const frame = element("div", "box", element("span", "", `${mark.name} ${moment.confidence.toFixed(2)}`));
    frame.style.inset = [top, 1 - right, 1 - bottom, left].map((edge) => `${100 * edge}%`).join(" ");
    return [frame];
  });
  byId("boxes").replaceChildren(...frames);
  cancelAnimationFrame(page.nextFrame);
  if (video && !video.paused) page.nextFrame = requestAnimationFrame(drawBoxes);
}

function setFile(file) {
  const old = byId("stage").querySelector("img, video");
  if (old) URL.revokeObjectURL(old.src);
  old?.remove();
  page.file = file;
  byId("stage").hidden = byId("remove").hidden = !file;
  if (file) {
    const view = element(mediaField(file) === "videos" ? "video" : "img", "");
    const settings = { alt: file.name, controls: true, muted: true, onplay: drawBoxes, onseeked: drawBoxes };
    byId("stage").prepend(Object.assign(view, settings, { src: URL.createObjectURL(file) }));
  } else {
    byId("file").value = "";
  }
  show([]);
}

// Snippets

const shellQuoted = (text) => `'${text.replaceAll("'", `'\\''`)}'`;

function asCurl() {
  const key = page.needsKey ? ' -H "Authorization: Bearer $ONEREAD_API_KEY"' : "";
  const curl = `curl ${shellQuoted(route("v1/systemone"))}${key} -H 'Content-Type: application/json'`;
  if (!page.file) return `${curl} --data-raw ${shellQuoted(`{${fieldsText()}}`)}`;
  const opening = shellQuoted(`{${fieldsText()},\n"${mediaField(page.file)}": ["`);
  const encoded = `base64 < ${shellQuoted(page.file.name)} | tr -d '\\n'`;
  return `{ printf %s ${opening}; ${encoded}; printf '"]}'; } | ${curl} --data-binary @-`;
}

function asPython() {
  const lines = `{${fieldsText()}}`.split("\n").map((line) => `    ${JSON.stringify(line)}`);
  const file = page.file && `base64.b64encode(open(${JSON.stringify(page.file.name)}, "rb").read()).decode()`;
  const key = page.needsKey ? ', "Authorization": "Bearer " + os.environ["ONEREAD_API_KEY"]' : "";
  const program = [
    `import ${[file && "base64", "json", key && "os", "urllib.request"].filter(Boolean).join(", ")}\n`,
    `body = json.loads(\n${lines.join("\n")}\n)`,
    file && `body["${mediaField(page.file)}"] = [${file}]`,
    `headers = {"Content-Type": "application/json"${key}}`,
    `request = urllib.request.Request(${JSON.stringify(route("v1/systemone"))}, json.dumps(body).encode(), headers)`,
    "print(json.dumps(json.load(urllib.request.urlopen(request)), indent=2))",
  ];
  return program.filter(Boolean).join("\n");
}

async function copy(snippet) {
  Object.assign(byId("snippet"), { textContent: snippet, hidden: false });
  // Browsers offer the clipboard only to pages on HTTPS or on this machine.
  const copied = await navigator.clipboard?.writeText(snippet).then(() => true, () => false);
  say(copied ? "Copied." : "Copy the text below the buttons.");
}

// Wiring

const reporting = (action) => async (event) => {
  event?.preventDefault();
  byId("ask").disabled = true;
  try {
    await action();
  } catch (error) {
    show([]);
    say(error.message, true);
  }
  byId("ask").disabled = false;
};

async function describeModel() {
  const reply = await fetch(route("v1/models"));
  const listing = await reply.json();
  if (!reply.ok) throw new Error(listing.message);
  page.needsKey = listing.x_requires_key;
  byId("model").textContent = listing.models[0].description;
  byId("drop").hidden = !listing.models[0].card.modalities.includes("image");
}

byId("request").onsubmit = reporting(ask);
byId("request").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("ask").click();
};
byId("curl").onclick = reporting(() => copy(asCurl()));
byId("python").onclick = reporting(() => copy(asPython()));
byId("file").onchange = (event) => setFile(event.target.files[0]);
byId("remove").onclick = () => setFile(null);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  setFile(event.dataTransfer.files[0]);
};
reporting(describeModel)();
