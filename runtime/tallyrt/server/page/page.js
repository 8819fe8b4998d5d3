// The page's state and event handlers. File names and messages are only ever assigned to `textContent`.

import { sendRequest } from "./api.js";
import { drawBoxes, drawMasks } from "./drawing.js";

const $ = (id) => document.getElementById(id);
const showStatus = (text) => ($("status").textContent = text);
const showError = (error) => ($("error").textContent = error.message);
const modelPromise = sendRequest("model", null, showStatus).then((response) => response.json());

let model = null;
let image = null; // the file, its `boxes`, and after the upload, the response of /images
let threshold = null;
let result = null;
let isBusy = false;
let isStale = false;

async function uploadImage(target) {
  if (target.file.size > model.max_upload_mb * 1e6) throw new Error(`the file is above ${model.max_upload_mb} MB`);
  showStatus("Reading the image…");
  const response = await sendRequest("images", { image: target.file, preview: true }, showStatus);
  Object.assign(target, await response.json());
}

/** Send a request about the image `target`. If the server has evicted it, upload it again and retry. */
async function sendImageRequest(target, path, fields) {
  const boxes = target.boxes.length ? JSON.stringify(target.boxes) : null;
  const send = () => sendRequest(path, { image_id: target.image_id, boxes, ...fields }, showStatus);
  return send().catch((error) => (error.status === 404 ? uploadImage(target).then(send) : Promise.reject(error)));
}

async function countObjects(target) {
  model = await modelPromise;
  if (!target.image_id) await uploadImage(target);
  renderPage();
  if (isStale || !(model.density || target.boxes.length || target.zeroShot)) return showStatus("");
  showStatus("Counting…");
  const start = performance.now();
  const fields = { threshold, [model.density ? "overlay" : "masks"]: $("details").checked };
  const newResult = await (await sendImageRequest(target, "count", fields)).json();
  if (isStale) return;
  result = newResult;
  const points = model.density ? `${newResult.points.length} points, ` : "";
  showStatus(`${points}${Math.round(performance.now() - start)} ms`);
}

/** Count again, one request at a time. Changes during a request cause one more, and a stale result is never shown. */
async function updateCount() {
  isStale = true;
  renderPage();
  if (isBusy || !image) return;
  for (isBusy = true; isStale; ) {
    isStale = false;
    renderPage();
    $("error").textContent = "";
    await countObjects(image).catch((error) => {
      result = null;
      showStatus("");
      showError(error);
    });
  }
  isBusy = false;
  renderPage();
}

function renderPage() {
  const isUploaded = Boolean(image?.image_id), boxes = image?.boxes ?? [];
  document.body.classList.toggle("busy", isBusy);
  $("empty").hidden = isUploaded;
  $("stage").hidden = !isUploaded;
  $("name").textContent = image?.file.name ?? "No image";
  $("count").textContent = result ? Math.round(result.count).toLocaleString() : "–";
  $("threshold-value").textContent = threshold ?? "auto";
  $("hint").textContent = boxes.length
    ? `${boxes.length} example${boxes.length > 1 ? "s" : ""}. Drag to add another.`
    : "Drag a box around one to three of the objects to count.";
  $("auto").disabled = threshold === null;
  $("undo").disabled = $("clear").disabled = $("save-prompt").disabled = !boxes.length;
  $("guess").disabled = !isUploaded || !model.zero_shot;
  $("save-result").disabled = !result || isBusy;
  if (!isUploaded) return;
  $("stage").style.setProperty("--aspect", image.width / image.height);
  $("boxes").setAttribute("viewBox", `0 0 ${image.width} ${image.height}`);
  $("picture").src = result?.overlay ?? image.preview;
  drawMasks($("masks-layer"), result?.masks ?? [], image);
  drawBoxes($("found"), result?.xyxy ?? [], true);
  drawBoxes($("exemplars"), boxes);
}

function openFile(file) {
  if (!file) return;
  [image, result] = [{ file, boxes: [] }, null];
  updateCount();
}

function setBoxes(boxes, zeroShot = false) {
  Object.assign(image, { boxes, zeroShot });
  if (!boxes.length) result = null;
  updateCount();
}

function setThreshold(value) {
  threshold = value;
  $("threshold").value = value ?? model?.floor;
  updateCount();
}

function downloadBlob(blob, file, suffix) {
  const link = document.createElement("a");
  link.download = file.name.replace(/\.[^.]*$/, "") + suffix;
  link.href = URL.createObjectURL(blob);
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/** Return a pointer event's [x, y] in image pixels, clamped to the image. */
function getImagePoint(event) {
  const bounds = $("stage").getBoundingClientRect();
  const toPixels = (fraction, side) => Math.round(Math.min(Math.max(fraction, 0), 1) * side);
  return [
    toPixels((event.clientX - bounds.left) / bounds.width, image.width),
    toPixels((event.clientY - bounds.top) / bounds.height, image.height),
  ];
}

$("stage").onpointerdown = (downEvent) => {
  if (downEvent.button !== 0 || image.boxes.length >= model.max_exemplars) return;
  const stage = $("stage"), [startX, startY] = getImagePoint(downEvent);
  const getBoxTo = ([x, y]) => [Math.min(startX, x), Math.min(startY, y), Math.max(startX, x), Math.max(startY, y)];
  stage.setPointerCapture(downEvent.pointerId);
  stage.onpointermove = (moveEvent) =>
    drawBoxes($("exemplars"), [...image.boxes, getBoxTo(getImagePoint(moveEvent))]);
  stage.onpointerup = stage.onpointercancel = (upEvent) => {
    stage.onpointermove = stage.onpointerup = stage.onpointercancel = null;
    const box = getBoxTo(getImagePoint(upEvent));
    const dragWidth = Math.abs(upEvent.clientX - downEvent.clientX);
    const dragHeight = Math.abs(upEvent.clientY - downEvent.clientY);
    const isValidBox = Math.min(dragWidth, dragHeight) >= 3 && box[2] > box[0] && box[3] > box[1];
    if (upEvent.type === "pointerup" && isValidBox) setBoxes([...image.boxes, box]);
    else renderPage();
  };
};

$("empty").onclick = $("choose").onclick = () => $("file").click();
$("file").onchange = ({ target }) => {
  openFile(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  openFile(event.dataTransfer.files[0]);
};
$("undo").onclick = () => setBoxes(image.boxes.slice(0, -1));
$("clear").onclick = () => setBoxes([]);
$("guess").onclick = () => setBoxes([], true);
$("threshold").oninput = ({ target }) => setThreshold(target.value);
$("auto").onclick = () => setThreshold(null);
$("details").onchange = updateCount;
$("save-result").onclick = () => {
  const { overlay, ...row } = result;
  downloadBlob(new Blob([JSON.stringify(row) + "\n"], { type: "application/json" }), image.file, ".json");
};
$("save-prompt").onclick = () => {
  const { file } = image;
  sendImageRequest(image, "prompt", {})
    .then(async (response) => downloadBlob(await response.blob(), file, ".prompt"))
    .catch(showError);
};

renderPage();
modelPromise.then((servedModel) => {
  model = servedModel;
  showStatus("");
  $("model").textContent = `${model.model} on ${model.backend}, ${model.precision}`;
  $("examples").hidden = $("save-prompt").hidden = model.density;
  $("stage").classList.toggle("drawable", model.max_exemplars > 0);
  if (model.density) {
    Object.assign($("threshold"), { min: 0.002, max: 0.2, step: 0.002 });
    $("threshold-name").textContent = "Point threshold";
    $("details-name").textContent = "Heat map";
  }
  $("threshold").value = model.floor;
}, showError);
