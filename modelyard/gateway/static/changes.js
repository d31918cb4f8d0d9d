// The owner's buttons. The service says which changes are possible, and a dialog shows how things are now and how they would be.

import { call, remove } from "./api.js";
import { button, callout, element, redraw } from "./dom.js";
import { count, duration, roundPercent, title } from "./format.js";

const dialog = document.querySelector("#change-dialog");
const STATUSES = {
  pending: "It is being built.",
  deployed: "It is deployed, and takes traffic.",
  inactive: "It is inactive: it gets no traffic from an arena, but still answers to its id.",
  trained: "It is trained, and not deployed.",
  failed: "It has failed, and keeps the files of its finished stages.",
  cancelled: "It is cancelled, and keeps the files of its finished stages for a retry.",
  torndown: "It is torn down: it answers nothing, and its checkpoint is freed. Its adapter stays, so it can be redeployed.",
};
const OUTCOMES = {
  cancel: STATUSES.cancelled,
  stop: "Training ends after this step, and the model goes on with the weights that it has by then.",
  deactivate: STATUSES.inactive,
  teardown: STATUSES.torndown,
};

/** Who answers an alias's requests, in a sentence for each version. */
function describe(roles, name) {
  if (!roles) return [`No version is promoted, so requests for “${name}” fail.`];
  const { current, canary, canary_percent: share, shadow, fallback, is_cascade: isCascade } = roles;
  const requests = canary ? `${roundPercent(1 - share / 100)} of requests` : "every request";
  return [
    isCascade ? `${current} gets ${requests}, and answers if it is sure enough.` : `${current} answers ${requests}.`,
    fallback && (isCascade ? `${fallback} answers the rest.` : `${fallback} answers when that fails.`),
    canary && `${canary} answers ${roundPercent(share / 100)}, as a canary.`,
    shadow && `${shadow} gets a copy of each, as a shadow.`,
  ].filter(Boolean);
}

/** A button whose dialog shows `now` beside `after(value)`, and then calls `apply(reason, value)`. `input` asks for the value. */
function changeButton(label, { heading, now, after, notes = [], warnings = [], input, apply, hasReason = true, isRisky = false }) {
  return button(label, async () => {
    const amount = input && Object.assign(element("input"), { type: "number", min: 0.1, max: 99.9, step: "any", required: true, value: input.value });
    const reason = Object.assign(element("input"), { maxLength: 1000 });
    const sides = element("div", "sides");
    const side = (name, lines, others) => element("div", "", element("h3", "", name), element("ul", "", ...lines.map((line) => element("li", others.includes(line) ? "" : "differs", line))));
    const compare = () => {
      const next = after(amount?.validity.valid ? amount.valueAsNumber : input?.value);
      sides.replaceChildren(side("Now", now, next), side("Afterwards", next, now));
    };
    const confirm = element("button", isRisky ? "primary risky" : "primary", label);
    const form = element(
      "form",
      "",
      element("h2", "", heading),
      amount && element("label", "", input.label, amount),
      sides,
      ...warnings.filter(Boolean).map((text) => callout("warning", text)),
      ...notes.filter(Boolean).map((text) => element("p", "", text)),
      hasReason && element("label", "", "Why, for the history (optional)", reason),
      element("div", "controls", confirm, button("Go back", () => dialog.close())),
    );
    form.oninput = compare;
    compare();
    dialog.replaceChildren(form);
    dialog.showModal();
    const isConfirmed = await new Promise((resolve) => {
      dialog.onclose = () => resolve(false);
      form.onsubmit = (event) => (event.preventDefault(), resolve(true));
    });
    if (!isConfirmed) return;
    confirm.disabled = true;
    try {
      await apply(reason.value.trim(), amount?.valueAsNumber);
    } finally {
      dialog.close();
      redraw();
    }
  });
}

/** The ways in which a version can enter its alias now. */
export function promotionButtons(alias, { status: { id, awaiting }, previews, min_agreement: minimum }) {
  const { name, roles, rules, changed_at: changedAt } = alias;
  const now = describe(roles, name);
  const promote = (body) => call(`api/v1/models/${id}/promote`, { ...body, changed_at: changedAt });
  const warnings = [awaiting.length > 0 && `${id} has not passed its evaluation.`];
  const [isCurrent, isCanary, isShadow] = [roles?.current, roles?.canary, roles?.shadow].map((each) => each === id);
  const watched = `Callers never see a shadow's replies. They are only compared with those that callers get.`;
  return [
    previews.promote && changeButton(isCurrent ? "Give it every request" : "Promote", {
      heading: isCurrent ? `Give ${id} every request?` : `Promote ${id}?`,
      now,
      after: () => describe(previews.promote, name),
      warnings: [...warnings, isCurrent && "It has proven its agreement only on the requests that it is sure of."],
      notes: [roles && !isCurrent && `${roles.current} stays deployed for at least ${duration(rules.warm_seconds)}, so that you can roll back.`],
      apply: (reason) => promote({ reason }),
    }),
    previews.canary && changeButton(isCanary ? "Change its share" : "Start a canary", {
      heading: isCanary ? `Change the share of ${id}?` : `Try ${id} as a canary?`,
      input: { label: "Its share of the requests, in percent", value: isCanary ? roles.canary_percent : 10 },
      now,
      after: (share) => describe({ ...previews.canary, canary_percent: share }, name),
      warnings,
      notes: [isCanary && "Its trial starts again.", canaryRule(rules)],
      apply: (reason, canary) => promote({ reason, canary }),
    }),
    previews.shadow && !isShadow && changeButton("Start a shadow", {
      heading: `Try ${id} as a shadow?`,
      now,
      after: () => describe(previews.shadow, name),
      notes: [watched, minimum ? `As its spec asks, it takes over once it has proven ${roundPercent(minimum)} agreement.` : "It takes over only if you promote it."],
      apply: (reason) => promote({ reason, shadow: true }),
    }),
    previews.shadow && !(isShadow && minimum) && changeButton("Start a cascade", {
      heading: `Try ${id} as a cascade?`,
      input: { label: "The least agreement of all replies, in percent", value: Math.round(1000 * (minimum ?? 0.95)) / 10 },
      now,
      after: (least) => [...describe(previews.shadow, name), `It then takes over the share on which it proves ${roundPercent(least / 100)} agreement.`],
      notes: [isShadow && "Its trial starts again.", watched],
      apply: (reason, least) => promote({ reason, cascade: least / 100 }),
    }),
  ].filter(Boolean);
}

export const canaryRule = (rules) =>
  `A canary is promoted after ${duration(rules.canary_seconds)} and ${count(rules.canary_requests)} requests, and undone if it proves worse.`;

/** Ends the alias's canary or shadow, or else takes it one version back. */
export function rollbackButton({ name, roles, changed_at: changedAt, after_rollback: next }) {
  const trial = roles?.canary ? "canary" : roles?.shadow && "shadow";
  return next && changeButton(trial ? `End the ${trial}` : "Roll back", {
    heading: trial ? `End the ${trial} ${roles[trial]}?` : `Roll “${name}” back to ${next.current}?`,
    now: describe(roles, name),
    after: () => describe(next, name),
    apply: (reason) => call(`api/v1/aliases/${name}/rollback`, { reason, changed_at: changedAt }),
  });
}

export function unpromoteButton({ name, roles }) {
  return roles && changeButton("Unpromote", {
    heading: `Remove the alias “${name}”?`,
    now: describe(roles, name),
    after: () => describe(null, name),
    notes: ["Its versions stay deployed, and its history is kept."],
    hasReason: false,
    isRisky: true,
    apply: () => remove(`api/v1/aliases/${name}`),
  });
}

/** The actions on a model itself. Those that take nothing away need no dialog. */
export function actionButtons({ status: model, actions, alias: { name, roles } }) {
  return actions.map((action) => {
    const apply = (reason) => call(`api/v1/models/${model.id}/${action}`, { reason });
    if (!OUTCOMES[action]) return button(title(action), () => apply("").finally(redraw));
    return changeButton(title(action), {
      heading: `${title(action)} ${model.id}?`,
      now: [STATUSES[model.status]],
      after: () => [OUTCOMES[action]],
      warnings: [
        model.is_rollback_target && `A rollback of “${name}” needs this version, so you could not roll back until it is deployed again.`,
        roles?.shadow === model.id && `This ends its trial as the shadow of “${name}”.`,
        roles?.fallback === model.id && `It is the fallback of “${name}”. Without it, nothing checks ${roles.current}, or answers when that fails.`,
      ],
      isRisky: action !== "stop",
      apply,
    });
  });
}
