"""Speculation with drafts that follow a script, since a random model would reject any others."""

import itertools

from tests.plugin import engine

MOST = 3
# A prompt alone that is as long as a full draft is given to the graph for drafts.
ROUNDS = [*engine.ROUNDS, [engine.ROUNDS[0][2][: MOST + 1]]]
_NEW_TOKENS = 36


class Proposer:
    """Knows what the model will say, and gets every seventh token wrong."""

    texts = ()
    most_accepted = 0

    def __init__(self, config):
        self._steps = itertools.count()

    def load_model(self, target):
        """The CPU's model runner expects this."""

    def propose(self, sampled, lengths, tokens, slot_mappings):
        step, drafts = next(self._steps), []
        for row, new in enumerate(sampled):
            Proposer.most_accepted = max(Proposer.most_accepted, len(new) - 1)
            # Full drafts for all requests, drafts of different lengths, and none at all.
            count = (MOST, MOST, (step + row) % (MOST + 1), MOST, 0)[step % 5] if new else 0
            drafts.append(self._draft(tokens[row, : lengths[row]].tolist(), count))
        return drafts

    def _draft(self, known, count):
        text = next((text for text in self.texts if text[: len(known)] == known), [])
        places = range(len(known), min(len(known) + count, len(text)))
        return [text[place] ^ (place % 7 == 0) for place in places]


def _answer(model, **options):
    speculation = {"model": f"{__name__}.Proposer", "num_speculative_tokens": MOST}
    llm = engine.start(model, speculative_config=speculation, **options)
    answers = []
    for prompts in ROUNDS:  # First without drafts, to learn the texts.
        plain = engine.generate(llm, prompts, _NEW_TOKENS)
        Proposer.texts = [answer.prompt + answer.tokens for answer in plain]
        answers += plain + engine.generate(llm, prompts, _NEW_TOKENS)
    assert Proposer.most_accepted == MOST
    return engine.Run(answers, "")


def run(model, **options):
    return engine.submit(_answer, model, **options).result()
