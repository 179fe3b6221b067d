// Requests one frame at a time from the server while a button is pressed. The server stores each tab's sessions.

const TARGET_FPS = 16;
const FRAME_INTERVAL_MS = 1000 / TARGET_FPS;
const RETRY_DELAY_MS = 500;
const SLOW_RESPONSE_MS = 3000;
const IDLE_POLL_INTERVAL_MS = 2000;
const FPS_WINDOW_LENGTH = 32;
const COMMAND_AXIS_COUNT = 5;
const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

const getElement = (id) => document.getElementById(id);
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const jogButtons = [...document.querySelectorAll("[data-key]")];
const tabId = (sessionStorage.tabId ??= crypto.randomUUID());

const pressedButtons = new Map(); // By key code or pointer id.
const tappedButtons = new Set(); // Pressed since the last command, so that a press between two frames is not lost.
const controlElements = new Map(); // By control name.
let frameTimestamps = [];
let currentFrame = null; // The server's latest FrameResponse.
let remainingFrameCount = 0;
let needsRefresh = true;
let resumeLoop = () => {};

/** Return the URL's scene as a number, null if it is absent, or the raw text for the server to reject. */
function getSceneFromUrl() {
  const text = new URLSearchParams(location.search).get("scene");
  return text !== null && /^\d+$/.test(text) ? Number(text) : text;
}

function getResetCount(scene) {
  return Number(sessionStorage[`resetCount ${scene}`] ?? 0);
}

function tapButton(button) {
  tappedButtons.add(button);
  resumeLoop();
}

function pressButton(inputId, button) {
  pressedButtons.set(inputId, button);
  renderButtons();
  tapButton(button);
}

function releaseButton(inputId) {
  pressedButtons.delete(inputId);
  renderButtons();
}

function releaseAllButtons() {
  pressedButtons.clear();
  renderButtons();
}

function renderButtons() {
  const activeButtons = new Set(pressedButtons.values());
  jogButtons.forEach((button) => button.classList.toggle("pressed", activeButtons.has(button)));
}

/** Discard pending input, and fetch the current frame without advancing. */
function scheduleRefresh() {
  needsRefresh = true;
  remainingFrameCount = 0;
  tappedButtons.clear();
  resumeLoop();
}

/** Return the next command, or null to pause. One chunk of zero commands follows a release, so that objects settle. */
function pollCommand() {
  const activeButtons = new Set([...pressedButtons.values(), ...tappedButtons]);
  tappedButtons.clear();
  if (activeButtons.size) remainingFrameCount = currentFrame.chunk_length + 1;
  if (!remainingFrameCount) return null;
  remainingFrameCount -= 1;
  const command = Array(COMMAND_AXIS_COUNT).fill(0);
  for (const { dataset } of activeButtons) command[dataset.axis] += Number(dataset.sign);
  return command;
}

/** Return the element that displays the control `name`. On first use, `createElement` builds it. */
function getControlElement(name, createElement) {
  if (!controlElements.has(name)) {
    const figure = getElement("controls").appendChild(document.createElement("figure"));
    figure.appendChild(document.createElement("figcaption")).textContent = `Input: ${name}`;
    figure.title = name;
    controlElements.set(name, figure.appendChild(createElement()));
  }
  return controlElements.get(name);
}

function createBarChart(barCount) {
  const chart = document.createElementNS(SVG_NAMESPACE, "svg");
  chart.setAttribute("viewBox", `0 -3 ${barCount} 6`);
  chart.setAttribute("preserveAspectRatio", "none");
  chart.append(document.createElementNS(SVG_NAMESPACE, "path"));
  return chart;
}

function renderFrame(frame) {
  getElement("task").textContent = `Scene ${frame.scene}. ${frame.instruction}`;
  getElement("prediction").src = frame.predicted_frame;
  getElement("simulator").hidden = !frame.true_frame;
  if (frame.true_frame) getElement("truth").src = frame.true_frame;
  for (const [name, dataUrl] of Object.entries(frame.image_controls)) {
    getControlElement(name, () => Object.assign(new Image(), { alt: name })).src = dataUrl;
  }
  for (const [name, values] of Object.entries(frame.vector_controls)) {
    const pathData = values.map((value, index) => `M${index + 0.1} 0v${-value}h0.8V0z`).join("");
    getControlElement(name, () => createBarChart(values.length)).firstChild.setAttribute("d", pathData);
  }
  getElement("gripper").hidden = frame.gripper_opening === null;
  getElement("opening").value = frame.gripper_opening ?? 0;
  getElement("opening-percent").textContent = `${Math.round(100 * frame.gripper_opening)}% open`;
}

function setStatus(message) {
  const prefix = currentFrame
    ? `Frame ${currentFrame.frame_index}, position ${currentFrame.position_cm.join(", ")} cm. `
    : "";
  getElement("status").textContent = prefix + message;
}

function updateFrameRate() {
  frameTimestamps = [...frameTimestamps, performance.now()].slice(-FPS_WINDOW_LENGTH);
  const fps = (1000 * (frameTimestamps.length - 1)) / (frameTimestamps.at(-1) - frameTimestamps[0]);
  setStatus(frameTimestamps.length > 4 ? `${fps.toFixed(0)} fps.` : "Running.");
}

/** Send `command`, or null for the current frame, and render the response. Return the server's error message or null. */
async function requestFrame(command) {
  const scene = getSceneFromUrl();
  const slowResponseTimer = setTimeout(() => setStatus("Waiting for the model."), SLOW_RESPONSE_MS);
  const response = await fetch("frame", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ tab_id: tabId, scene, reset_count: getResetCount(scene), command }),
  }).finally(() => clearTimeout(slowResponseTimer));
  if (response.status === 400) return response.text();
  if (!response.ok) return "Server error. See the terminal of ioi play for the cause.";
  const previousFrame = currentFrame;
  currentFrame = await response.json();
  if (scene === null) history.replaceState(null, "", `?scene=${currentFrame.scene}`);
  renderFrame(currentFrame);
  // Limit messages persist until the next nonzero command, so that they remain readable after a short press.
  const isSameFrame =
    currentFrame.frame_index === previousFrame?.frame_index && currentFrame.scene === previousFrame?.scene;
  const hasSessionChanged = !command && !isSameFrame;
  if (hasSessionChanged || command?.some(Boolean)) {
    getElement("notice").textContent = currentFrame.limit_messages.join(" ");
  }
  return null;
}

async function runFrameLoop() {
  let nextFrameTime = 0;
  while (true) {
    const command = needsRefresh || !currentFrame ? null : pollCommand();
    if (!needsRefresh && !command) {
      frameTimestamps = [];
      setStatus(currentFrame ? "Paused. Hold a key or a button." : "Stopped.");
      await new Promise((resolve) => (resumeLoop = resolve));
      continue;
    }
    needsRefresh = false;
    try {
      const errorMessage = await requestFrame(command);
      document.body.classList.remove("disconnected");
      if (errorMessage) {
        getElement("notice").textContent = errorMessage;
        currentFrame = null;
      } else if (command) {
        updateFrameRate();
      }
    } catch {
      document.body.classList.add("disconnected");
      setStatus("Disconnected from ioi play. Retrying.");
      scheduleRefresh();
      await sleep(RETRY_DELAY_MS);
    }
    // A chunk's first frame is slow, so later frames may catch up by at most two frame intervals.
    nextFrameTime = Math.max(nextFrameTime + FRAME_INTERVAL_MS, performance.now() - 2 * FRAME_INTERVAL_MS);
    if (!frameTimestamps.length) nextFrameTime = performance.now();
    await sleep(nextFrameTime - performance.now());
  }
}

for (const button of jogButtons) {
  button.addEventListener("pointerdown", (event) => {
    if (event.button === 0) pressButton(event.pointerId, button);
  });
  button.addEventListener("pointerleave", (event) => releaseButton(event.pointerId));
  button.addEventListener("contextmenu", (event) => event.preventDefault());
  // Screen readers dispatch a click without pointer or key events.
  button.addEventListener("click", (event) => {
    if (event.detail === 0) tapButton(button);
  });
}
for (const eventType of ["pointerup", "pointercancel"]) {
  addEventListener(eventType, (event) => releaseButton(event.pointerId));
}

addEventListener("keydown", (event) => {
  const isActivationKey = ["Space", "Enter"].includes(event.code);
  const button = jogButtons.find((candidate) =>
    isActivationKey ? candidate === event.target : candidate.dataset.key === event.code,
  );
  if (!button || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  if (!event.repeat) pressButton(event.code, button);
});
addEventListener("keyup", (event) => {
  if (pressedButtons.has(event.code)) event.preventDefault();
  releaseButton(event.code);
});
addEventListener("blur", releaseAllButtons); // An unfocused window receives no keyup events.
for (const eventType of ["popstate", "online", "offline", "pageshow"]) addEventListener(eventType, scheduleRefresh);
// Polling lets an idle page detect that the server has stopped.
setInterval(() => {
  const isIdle = currentFrame && !remainingFrameCount && !pressedButtons.size && !tappedButtons.size;
  if (isIdle && !document.hidden) scheduleRefresh();
}, IDLE_POLL_INTERVAL_MS);

getElement("reset").addEventListener("click", () => {
  const scene = getSceneFromUrl();
  sessionStorage[`resetCount ${scene}`] = getResetCount(scene) + 1;
  scheduleRefresh();
});
getElement("next-scene").addEventListener("click", () => {
  history.pushState(null, "", `?scene=${currentFrame ? Number(getSceneFromUrl()) + 1 : 0}`);
  scheduleRefresh();
});

runFrameLoop();
