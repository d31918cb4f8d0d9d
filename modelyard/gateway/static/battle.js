import { call, voter } from "./api.js";
import { Conversation } from "./conversation.js";
import { button, element } from "./dom.js";
import { CUT, replyCard } from "./reply.js";

const CHOICES = { a: "A is better", tie: "It's a tie", b: "B is better" };
const NEEDS_TWO = "A battle needs two deployed models whose specs name the same arena.";

export const battle = new Conversation("battle", {
  words: {
    title: "Which reply is better?",
    about: "Two models answer. You learn which they are after you vote.",
    chooser: "Arena",
    empty: "Ask a question to start a battle.",
    placeholder: "Ask both models",
  },

  async choices() {
    return (await call("api/v1/arenas")).filter(({ models }) => models.length > 1).map(({ name }) => [name, name]);
  },

  whyUnavailable(arena, hasOthers) {
    if (!arena) return NEEDS_TWO;
    const next = hasOthers ? "Choose another arena, or see" : "See";
    return `The arena “${arena}” has fewer than two live models now. ${next} how it ended on the leaderboard.`;
  },

  async answer(turn, { choice, messages, signal }) {
    turn.battle = await call("api/v1/battles", { arena: choice, messages }, signal);
    for (const reply of [turn.battle.a, turn.battle.b]) if (reply.cut) reply.note = CUT;
  },

  whenAnswered: (turn) => battle.scrollTo(turn),
  hasAnswer: (turn) => Boolean(turn.battle),
  reply: (turn) => turn.receipt && turn.battle[keptSide(turn.receipt)].content,

  draw(turn) {
    const pair = element("div", "pair", card(turn, "a"), card(turn, "b"));
    if (!turn.battle) return [pair];
    const buttons = Object.entries(CHOICES).map(([winner, label]) => button(label, () => vote(turn, winner)));
    return [pair, element("div", "ballot", ...(turn.receipt ? [outcome(turn.receipt)] : buttons))];
  },
});

function card({ battle: replies, receipt }, side) {
  const node = replyCard(`Model ${side.toUpperCase()}`, replies?.[side] ?? { content: "" }, { isBusy: !replies, takesThumb: Boolean(receipt) });
  if (receipt) node.firstChild.append(element("span", "revealed", receipt[`model_${side}`]));
  node.classList.toggle("won", receipt?.winner === side);
  return node;
}

/** If this fails, the buttons stay, since it is safe to send a vote again. */
async function vote(turn, winner) {
  turn.receipt = await call(`api/v1/battles/${turn.battle.id}/vote`, { winner, voter: voter() });
  sessionStorage.setItem("modelyard.arena", battle.choice);
  battle.redraw(turn);
  battle.thread.querySelector(".turn:last-child .ballot")?.scrollIntoView({ block: "nearest" });
}

const keptSide = ({ winner }) => (winner === "b" ? "b" : "a");

function outcome(receipt) {
  const uncounted = receipt.repeat ? "Your first vote stands." : "Your vote is kept, but adds nothing to the ratings.";
  const names = `A was ${receipt.model_a}, and B was ${receipt.model_b}.`;
  return `${names} ${receipt.counted ? "Your vote counts." : uncounted} The next turn goes on from reply ${keptSide(receipt).toUpperCase()}.`;
}
