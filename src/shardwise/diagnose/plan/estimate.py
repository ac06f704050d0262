"""One rank's memory at the peak of a step, and the bytes that it sends in a step. Arithmetic only."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass

from shardwise.diagnose.plan.footprint import Activations, Footprint, Weight

_FP32 = 4
_MOMENTS = {"adamw": 2, "muon": 1, "sgd": 0}
_STAGING_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Setup:
    """The flags of `shardwise train` that decide memory and traffic."""

    world_size: int
    batch_size: int
    micro_batch_size: int
    shard_size: int  # Under hybrid_shard.
    shared: bool  # The ranks are CPU ranks of one host.
    strategy: str = "full_shard"
    precision: str = "fp32"
    optimizer: str = "adamw"
    checkpoint_activations: bool = False
    offload: bool = False

    @property
    def shards(self) -> int:
        return {"no_shard": 1, "hybrid_shard": self.shard_size}.get(self.strategy, self.world_size)

    @property
    def micro_batches(self) -> int:
        return -(-self.batch_size // (self.world_size * self.micro_batch_size))

    @property
    def compute_width(self) -> int:
        return 2 if self.precision == "bf16" else _FP32

    def resting_width(self, weight: Weight) -> int:
        return _FP32 if weight.trainable else self.compute_width


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank's device."""

    weights: int
    gradients: int
    optimizer: int
    buffers: int
    activations: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


def memory(model: Footprint, setup: Setup) -> Memory:
    resting = [] if setup.offload else model.weights
    gradients = _FP32 * _elements(_trainable(resting), setup.shards)
    return Memory(
        weights=sum(weight.elements(setup.shards) * setup.resting_width(weight) for weight in resting),
        gradients=gradients,
        optimizer=gradients * _MOMENTS[setup.optimizer],
        buffers=_gathered(model, setup) + _unreduced(model, setup),
        activations=setup.micro_batch_size * _activations(model.activations, setup),
    )


def traffic(model: Footprint, setup: Setup) -> int:
    """Return the bytes that one rank hands to others in an optimizer step."""
    shards, replicas = setup.shards, setup.world_size // setup.shards
    gathered = _elements(model.weights, shards)
    if setup.strategy in ("full_shard", "hybrid_shard"):
        gathered += sum(_elements(block, shards) for block in model.blocks)  # Again in backward; the root is kept.
    gradient = _FP32 * _elements(_trainable(model.weights), shards)
    within_group = (shards - 1) * (gradient + (0 if setup.shared else gathered * setup.compute_width))
    across_groups = 2 * gradient * (replicas - 1) // replicas
    # Only whole replicas can put their reduce off until the last micro-batch at no cost in memory.
    return (within_group + across_groups) * (1 if shards == 1 else setup.micro_batches)


def _gathered(model: Footprint, setup: Setup) -> int:
    """Return the bytes of weights that are held for use, beside those at rest."""
    if (setup.shared or setup.shards == 1) and not setup.offload:
        # They are used where they rest, unless they must be cast first.
        cast = [weight for weight in model.weights if setup.resting_width(weight) != setup.compute_width]
        return _elements(cast, setup.shards) * setup.compute_width
    blocks = sorted(map(_elements, model.blocks))
    held = blocks[-2:] if setup.strategy in ("full_shard", "hybrid_shard") else blocks  # One in use, one prefetched.
    return (_elements(model.root) + sum(held)) * setup.compute_width


def _unreduced(model: Footprint, setup: Setup) -> int:
    """Return the bytes of whole gradients that wait for their reduce, and of the memory that they pass through."""
    root = _elements(_trainable(model.root))
    block = max((_elements(_trainable(block)) for block in model.blocks), default=0)
    staging = _STAGING_BYTES if setup.shared else _FP32 * max(root, block)
    tied = sum((weight.users - 1) * weight.elements() for weight in _trainable(model.root))
    return (root + tied + block) * setup.compute_width + (staging if setup.world_size > 1 else 0)


def _activations(saved: Activations, setup: Setup) -> int:
    blocks = sum(saved.blocks)
    if setup.checkpoint_activations:
        blocks = len(saved.blocks) * saved.block_input + max(saved.blocks, default=0)
    # As backward starts, the log-probabilities, their gradient and that of the logits exist together.
    return saved.outside_blocks + blocks + 3 * saved.logits


def _trainable(weights: Iterable[Weight]) -> list[Weight]:
    return [weight for weight in weights if weight.trainable]


def _elements(weights: Iterable[Weight], shard_size: int = 1) -> int:
    return sum(weight.elements(shard_size) for weight in weights)
