"""Records a model drafter's logits on every rank, then swaps its drafts for ones often right."""

import json
import os
from collections import defaultdict
from functools import partialmethod

from paceline.worker.speculation.controller import FixedCounts
from paceline.worker.speculation.drafters import dflash, stepwise
from paceline.worker.speculation.drafters.drafter import Proposal
from paceline.worker.speculation.drafters.own_weights import OwnWeightsSource
from paceline.worker.speculation.drafters.shared_mtp import SharedMtpSource
from tests.support.substitution import substitute


def watch(folder):
    rows, histories = defaultdict(list), {}
    sample, walk = stepwise.sample_drafts, dflash.Selector.walk
    propose = OwnWeightsSource.propose

    def sample_drafts(backend, logits, spans):
        for (span, _), row in zip(spans, logits.tolist(), strict=True):
            rows[span.slot].append(row)
        return sample(backend, logits, spans)

    def walk_block(self, spans, hidden, logits):
        for span, block in zip(spans, logits.chunk(len(spans)), strict=True):
            rows[span.slot] = block.tolist()
        return walk(self, spans, hidden, logits)

    def draft_and_record(self, draft, spans):
        rows.clear()
        made = draft(self, spans)
        with (folder / f"drafts-{os.getpid()}").open("a") as record:
            for span, drafts in zip(spans, made, strict=True):
                if span.count:
                    call = {"tokens": histories[span.slot], "drafts": list(drafts.tokens)}
                    call |= {"odds": list(drafts.odds), "logits": rows[span.slot]}
                    print(json.dumps(call), file=record)
        return made

    def propose_and_swap(self, orders, go_on):
        histories.update({order.slot: order.tokens for order in orders})
        scripts, swapped = json.loads((folder / "scripts").read_text()), []
        for order, own in zip(orders, propose(self, orders, go_on), strict=True):
            seen = len(order.tokens)
            truth = next((s["tokens"] for s in scripts if s["tokens"][:seen] == order.tokens), [])
            right = truth[seen:][: min(order.tokens[-1] % 4, len(own.tokens))]
            swapped.append(Proposal([*right, *own.tokens[len(right) :]]))
        return swapped

    def is_suspended(self, slot):
        """For five steps or so, now and then."""
        self.asked = getattr(self, "asked", 0) + 1
        return self.asked % 60 > 44

    substitute(stepwise, "sample_drafts", sample_drafts)
    substitute(dflash, "sample_drafts", sample_drafts)
    substitute(dflash.Selector, "walk", walk_block)
    for source in OwnWeightsSource, SharedMtpSource:
        substitute(source, "draft", partialmethod(draft_and_record, source.draft))
    substitute(OwnWeightsSource, "propose", propose_and_swap)
    substitute(FixedCounts, "is_suspended", is_suspended)
