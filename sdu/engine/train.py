"""The one training loop: fine-tuning, unlearning and relearning differ only in their terms."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, tee

import numpy as np
import torch
from torch import Tensor

from sdu.engine.chat import Example
from sdu.engine.device import reusing_freed_memory
from sdu.engine.model import Model
from sdu.engine.optimizer import AdamW
from sdu.engine.score import MicroBatch, answer_states, by_chunks, micro_batches
from sdu.engine.settings import Training
from sdu.engine.terms import Answers, StateTerm, Term, shuffled_batches
from sdu.errors import SduError
from sdu.hashing import derive_seed
from sdu.runs.evidence import Step

Terms = Mapping[str, Term | StateTerm]
AfterStep = Callable[[int], None]  # told how many steps are done


@dataclass(frozen=True)
class _Share:
    """A term's part in one step."""

    term: Term | StateTerm
    chosen: dict[int, int]  # from places among the step's examples to indices among the term's
    scale: float  # counted over the whole step, so that micro-batches cannot change the objective
    reference_states: Mapping[int, Tensor]


def choose_weights(model: Model, settings: Training, seed: int, modules: Sequence[str] | None = None) -> None:
    """Lets the named modules train, or else all: themselves, or through LoRA if the settings say so."""
    model.merge_adapter()
    if settings.lora_rank:
        from sdu.engine.lora import add_adapter

        add_adapter(model, settings.lora_rank, derive_seed(seed, "lora"), modules)
        return
    model.network.requires_grad_(modules is None)
    for name in modules or []:
        model.network.get_submodule(name).weight.requires_grad_()


@reusing_freed_memory()
def train(
    model: Model, terms: Terms, rates: Sequence[float], weight_decay: float, after_step: AfterStep | None = None
) -> list[Step]:
    """Takes one step at each of `rates`, changing in place the weights that require a gradient."""
    # A batch is drawn only as its step comes, so that it may depend on the model as it is by then.
    streams = {name: tee(islice(term.batches, len(rates))) for name, term in terms.items()}
    references = {name: _reference_states(model, term, streams[name][1]) for name, term in terms.items()}
    parameters = [parameter for parameter in model.network.parameters() if parameter.requires_grad]
    model.budget.require_room_to_train(sum(parameter.numel() for parameter in parameters))
    optimizer = AdamW(parameters, model.runtime.precision, weight_decay)
    max_nodes = model.budget.training_tokens(sum(parameter.nbytes for parameter in parameters))
    steps: list[Step] = []
    for number, rate in enumerate(rates):
        batches = {name: list(next(stream)) for name, (stream, _) in streams.items()}
        losses = _accumulate_gradients(model, terms, batches, references, max_nodes)
        gradient_norm = optimizer.gradient_norm()
        *values, norm = torch.cat([losses, gradient_norm[None]]).tolist()
        if not math.isfinite(sum(values) + norm):
            raise SduError(
                f"The loss or its gradient is not finite at step {number + 1} of {len(rates)}. "
                f"Lower the learning rate, which is {max(rates):g}."
            )
        optimizer.step(rate, gradient_norm)
        named_losses = dict(zip(terms, values, strict=True))
        steps.append(Step(learning_rate=rate, gradient_norm=norm, losses=named_losses, rows=batches))
        model.runtime.progress("training", len(steps), len(rates))
        if after_step:
            after_step(len(steps))
    return steps


def finetune(
    model: Model, examples: Sequence[Example], settings: Training, seed: int, after_step: AfterStep | None = None
) -> list[Step]:
    choose_weights(model, settings, seed)
    terms = {"likelihood": Term(examples, shuffled_batches(len(examples), settings.batch_size, seed))}
    return train(model, terms, settings.learning_rates(len(examples)), settings.weight_decay, after_step)


def _reference_states(model: Model, term: Term | StateTerm, batches: Iterable[Sequence[int]]) -> dict[int, Tensor]:
    """Of the rows that will be drawn. They take far less room than a second model would."""
    if not (isinstance(term, StateTerm) and term.needs_reference):
        return {}
    drawn = sorted({index for batch in batches for index in batch})
    return dict(zip(drawn, answer_states(model, [term.examples[i] for i in drawn], term.block), strict=True))


def _accumulate_gradients(
    model: Model,
    terms: Terms,
    batches: Mapping[str, Sequence[int]],
    references: Mapping[str, Mapping[int, Tensor]],
    max_nodes: int,
) -> Tensor:
    """Returns each term's share of the loss. All terms' rows go through the model together."""
    examples: list[Example] = []
    leaders: list[int] = []
    shares = []
    for name, term in terms.items():
        width, per_row = (term.answers_per_row, term.per == "row") if isinstance(term, Term) else (1, False)
        chosen = dict(enumerate((row * width + i for row in batches[name] for i in range(width)), len(examples)))
        leaders += [place - index % width for place, index in chosen.items()]
        examples += [term.examples[index] for index in chosen.values()]
        divisor = len(batches[name]) if per_row else sum(len(examples[place].answer) for place in chosen)
        shares.append(_Share(term, chosen, term.weight / divisor, references[name]))

    (block,) = {term.block if isinstance(term, StateTerm) else None for term in terms.values()}
    totals = torch.zeros(len(terms), dtype=torch.float32, device=model.device)
    for batch in micro_batches(model, examples, max_nodes, leaders=leaders, block=block):
        members = [[place for place in batch.indices if place in share.chosen] for share in shares]
        # One use of the head for all terms, since each use costs a gradient of the head's size.
        scored = [places if isinstance(s.term, Term) else [] for s, places in zip(shares, members, strict=True)]
        all_scored = [place for places in scored for place in places]
        log_probs = batch.read(all_scored) if all_scored else totals.new_zeros(0)
        parts = log_probs.split([sum(batch.lengths(places)) for places in scored])
        losses = torch.stack(
            [
                _summed_loss(share, batch, places, part) * share.scale if places else totals.new_zeros(())
                for share, places, part in zip(shares, members, parts, strict=True)
            ]
        )
        losses.sum().backward()
        totals += losses.detach()
    return totals


def _summed_loss(share: _Share, batch: MicroBatch, places: Sequence[int], log_probs: Tensor) -> Tensor:
    term, model, indices = share.term, batch.model, [share.chosen[place] for place in places]
    if isinstance(term, StateTerm):
        loss, before = term.loss, None
        if term.needs_reference:
            before = torch.cat([share.reference_states[i] for i in indices]).to(model.device, non_blocking=True)

        def on_chunk(first: int, states: Tensor) -> Tensor:
            return loss(states, None if before is None else before[first : first + len(states)])

        return by_chunks(on_chunk, batch.states(places), model.budget.head_rows()).sum()

    lengths = np.array(batch.lengths(places))
    filled = np.arange(lengths.max()) < lengths[:, None]
    padded = log_probs.new_zeros(filled.size).index_add(0, model.tensor(np.flatnonzero(filled)), log_probs)
    references = [math.nan if term.reference_log_probs is None else term.reference_log_probs[i] for i in indices]
    losses = term.loss(
        Answers(padded.view(filled.shape), model.tensor(lengths), model.tensor(np.array(references, dtype=np.float32)))
    )
    if losses.shape != (rows := (len(places) // term.answers_per_row,)):
        # A mean, say, would make the objective depend on the size of micro-batches.
        raise SduError(f"A loss must give one value for each row: shape {rows}, not {tuple(losses.shape)}.")
    return losses.sum()
