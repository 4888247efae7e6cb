"""What a model's own modules say of it. `worker.sizing.survey` finds this out, and the planner reads it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Matrix:
    """All of the text model's matrices that have one name and size."""

    # As `target_modules` has it.
    name: str
    inputs: int
    outputs: int
    count: int
    # For a stack, which holds a matrix for each expert.
    experts: int = 0
    adaptable: bool = True
    # It chooses a mixture's experts.
    routes: bool = False

    @property
    def copies(self) -> int:
        return self.count * (self.experts or 1)

    @property
    def weights(self) -> int:
        return self.copies * self.inputs * self.outputs


@dataclass(frozen=True)
class Census:
    matrices: tuple[Matrix, ...]
    # With every embedding, and the head unless it is tied.
    text_weights: int
    other_weights: int
    # For each layer, the numbers that a token leaves for the packed engine's backward pass.
    kept: tuple[int, ...]
    # The widest dense MLP.
    intermediate: int
    # Means over all the layers, those without attention included.
    query_width: int
    key_width: int
    # Numbers that a token's embeddings for each layer take together.
    layer_inputs: int = 0
    # Numbers in all the recurrent states of one row.
    recurrent_state: int = 0
    # Its layers came with the model, and are not transformers'.
    own_code: bool = False
    # The query width of each layer whose heads the flash kernel does not take.
    without_flash: tuple[int, ...] = ()
