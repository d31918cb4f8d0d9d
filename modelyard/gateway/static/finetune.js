// A new fine-tune from a file.

import { call } from "./api.js";
import { element, reporting, table } from "./dom.js";

const form = document.querySelector("#new-view form");
const check = form.querySelector(".check");
const fields = form.elements;
const METHODS = { preference: "dpo", labelled: "kto" };
let dataset;

fields.file.addEventListener("change", reporting(async () => {
  const [file] = fields.file.files;
  const body = new FormData();
  dataset = null;
  fields.start.disabled = true;
  check.replaceChildren();
  if (!file) return;
  body.append("file", file);
  const { id, address } = await call("api/v1/datasets", body);
  const report = await call(`api/v1/datasets/${id}/check`);
  if (file !== fields.file.files[0]) return;
  dataset = { address, method: METHODS[report.kind] ?? "sft" };
  const problems = report.problems.slice(0, 10).map(({ row, message }) => `Row ${row}: ${message}`);
  const columns = Object.keys(report.preview[0] ?? {}).map((name) => [name, "prose", (row) => row[name]]);
  check.replaceChildren(
    element("p", "", `${report.rows} rows in the ${report.layout} layout, ${report.bad_rows || "none"} of them bad. The method is ${dataset.method}.`),
    element("ul", "note", ...[...problems, ...report.notes, ...report.advice].map((text) => element("li", "", text))),
    table(columns, report.preview),
  );
  fields.skip.parentElement.hidden = !report.bad_rows;
  fields.skip.required = report.bad_rows > 0;
  fields.start.disabled = report.bad_rows === report.rows;
}));

form.addEventListener("submit", reporting(async (event) => {
  event.preventDefault();
  const spec = {
    name: fields.title.value.trim(),
    base_model: fields.base.value.trim(),
    dataset: dataset.address,
    skip_bad_rows: fields.skip.checked,
    arena: fields.arena.value.trim() || null,
    training: { method: dataset.method, epochs: fields.epochs.valueAsNumber || null },
  };
  fields.start.disabled = true;
  try {
    location.hash = `#models/${(await call("api/v1/training/jobs", { spec })).id}`;
  } finally {
    fields.start.disabled = false;
  }
}));

export async function showForm() {
  const known = await call("api/v1/base-models");
  form.querySelector("datalist").replaceChildren(...known.map((name) => new Option(name)));
}
