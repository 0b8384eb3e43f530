from paceline.worker.spec.families.settings import DecoderSettings
from paceline.worker.spec.layers import DenseSpec, LayerSpec


class Llama(DecoderSettings):
    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention(), DenseSpec(self.intermediate_size))
