// A new fine-tune from a file.

import { call } from "./api.js";
import { button, callout, element, patch, reporting, table } from "./dom.js";
import { count, plural, title } from "./format.js";

const form = document.querySelector("#new-view form");
const [chosen, picker, check] = [".chosen", ".picker", ".check"].map((selector) => form.querySelector(selector));
const fields = form.elements;
const PROBLEMS_SHOWN = 10;
// For each kind of dataset: its method, and what the model learns.
const KINDS = {
  chat: ["sft", "The model learns to give these replies."],
  text: ["sft", "The model learns to continue this text."],
  preference: ["dpo", "The model learns to prefer the better reply, by DPO."],
  labelled: ["kto", "The model learns from replies that are marked good or bad, by KTO."],
};
const ROLES = {
  prompt: "What the user says",
  completion: "The reply",
  label: "The label",
  system: "The system prompt",
  input: "More for the prompt",
  images: "A picture",
  messages: "A whole conversation",
  chosen: "The better reply",
  rejected: "The worse reply",
  text: "Plain text",
};
let upload; // the chosen file's address at the gateway
let dataset; // what the spec says of it, once it has passed its check
let checking = new AbortController();
let suggestedBase = "";

/** Forget what was checked, and stop a check that is under way, so that Submit can only send what the page shows. */
function startOver(message) {
  checking.abort();
  checking = new AbortController();
  dataset = null;
  fields.start.disabled = true;
  Object.assign(fields.skip, { checked: false, required: false }).parentElement.hidden = true;
  patch(check, [message && element("p", "faint", message)]);
  return checking.signal;
}

function showFailure(error) {
  if (error.name !== "AbortError") patch(check, [callout("error", error.message)]);
}

fields.file.addEventListener("change", async () => {
  const files = [...fields.file.files];
  if (!files.length) return;
  // A browser reports no change when the same path is chosen twice, though the file may have been fixed since.
  fields.file.value = "";
  const signal = startOver("Reading the file…");
  chosen.textContent = files.map(({ name }) => name).join(" and ");
  picker.hidden = true;
  try {
    const body = new FormData();
    for (const file of files) body.append(files.length > 1 && /\.zip$/i.test(file.name) ? "pictures" : "file", file);
    if (body.getAll("file").length !== 1 || files.length > 2) throw new Error("Choose one file of rows, and at most one zip file of their pictures.");
    upload = await call("api/v1/datasets", body, signal);
    offerColumns(await call(`api/v1/datasets/${upload.id}/columns`, undefined, signal));
    await checkUpload();
  } catch (error) {
    showFailure(error);
  }
});

function offerColumns(columns) {
  const row = ([name, values]) => {
    const select = element("select", "", new Option("–", ""), ...Object.entries(ROLES).map(([role, label]) => new Option(label, role)));
    Object.assign(select, { ariaLabel: `The column ${name}` }).dataset.column = name;
    return element("li", "", element("div", "", element("strong", "", name), element("small", "", values.join(" · "))), select);
  };
  picker.querySelector("ul").replaceChildren(...Object.entries(columns).map(row));
  Object.assign(picker, { hidden: Object.keys(columns).length === 0, open: false });
}

picker.addEventListener("change", ({ target }) => {
  for (const other of picker.querySelectorAll("select")) {
    if (other !== target && other.value === target.value) other.value = "";
  }
  checkUpload().catch(showFailure);
});

async function checkUpload() {
  const signal = startOver("Checking the rows…");
  const picked = [...picker.querySelectorAll("select")].filter(({ value }) => value);
  const columns = Object.fromEntries(picked.map((select) => [select.value, select.dataset.column]));
  let report;
  try {
    report = await call(`api/v1/datasets/${upload.id}/check`, { columns }, signal);
  } catch (error) {
    // The service's message gives the fix for a spec or a command. Here the fix is the list of columns.
    const needsColumns = !picker.hidden && error.message.includes("`columns:");
    picker.open ||= needsColumns;
    if (!needsColumns) throw error;
    return patch(check, [callout("warning", picked.length ? "Those columns are not enough to train on. A prompt needs a reply or a label." : "Say above which column holds what.")]);
  }
  const isUsable = report.bad_rows < report.rows;
  if (isUsable) dataset = { dataset: upload.address, columns, method: KINDS[report.kind][0] };
  picker.open ||= !isUsable;
  suggestBase(report.encoder ?? "");
  patch(check, findings(report, isUsable));
  fields.skip.required = isUsable && report.bad_rows > 0;
  fields.skip.parentElement.hidden = !fields.skip.required;
  fields.start.disabled = !isUsable;
}

function findings({ rows, bad_rows: bad, kind, problems, notes, advice, labels, encoder, preview, preview_pictures: pictures }, isUsable) {
  const list = (texts) => element("ul", "", ...texts.map((text) => element("li", "", text)));
  const faults = problems.slice(0, PROBLEMS_SHOWN).map(({ row, message }) => `Row ${count(row)}: ${message}`);
  const others = [...notes, ...advice.filter((text) => !encoder || !text.includes(encoder))];
  const columns = Object.keys(preview[0] ?? {}).filter((name) => name !== "turns").map((name) => [title(name), "prose", (row) => row[name]]);
  const thumbnails = (urls) => urls.length > 0 ? element("span", "", ...urls.map((src) => Object.assign(element("img"), { src, alt: "A picture in this row" }))) : null;
  return [
    bad > 0 && callout(isUsable ? "warning" : "error", element("strong", "", `${count(bad)} of ${plural(rows, "row")} cannot be used`), list(faults)),
    isUsable && element("p", "", `${plural(rows - bad, "row")} can be used. ${KINDS[kind][1]}`),
    encoder && callout(
      "",
      element("p", "", `The replies are a closed set of ${plural(labels, "label")}. On the text encoder ${encoder}, the model is a classifier, which trains and answers many times faster than a chat model.`),
      fields.base.value === encoder
        ? element("p", "", "It is filled in as the base model below.")
        : button("Use this encoder", () => ((fields.base.value = suggestedBase = encoder), fields.base.focus())),
    ),
    others.length > 0 && callout("", list(others)),
    preview.length > 0 && table([["Pictures", "status", (row) => thumbnails(pictures[preview.indexOf(row)])], ...columns], preview),
  ];
}

/** Fill in the base model, unless the owner has typed one. */
function suggestBase(name) {
  if (["", suggestedBase].includes(fields.base.value)) fields.base.value = suggestedBase = name;
}

form.addEventListener("submit", reporting(async (event) => {
  event.preventDefault();
  const { method, ...reading } = dataset;
  const spec = {
    name: fields.title.value.trim(),
    base_model: fields.base.value.trim(),
    ...reading,
    skip_bad_rows: fields.skip.checked,
    arena: fields.arena.value.trim() || null,
    training: { method, epochs: fields.epochs.valueAsNumber || null },
  };
  fields.start.disabled = true;
  try {
    location.hash = `#models/${(await call("api/v1/training/jobs", { spec })).id}`;
  } finally {
    fields.start.disabled = !dataset;
  }
  // The file may change before the next fine-tune, so it must be chosen again.
  startOver();
  chosen.textContent = "";
  picker.hidden = true;
}));

export async function showForm() {
  const known = await call("api/v1/base-models");
  form.querySelector("datalist").replaceChildren(...known.map((name) => new Option(name)));
}
