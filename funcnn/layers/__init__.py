"""The layers, one family a file."""

from funcnn.layers.activation import *
from funcnn.layers.attention import *
from funcnn.layers.bilinear import *
from funcnn.layers.container import *
from funcnn.layers.conv import *
from funcnn.layers.dropout import *
from funcnn.layers.embedding import *
from funcnn.layers.experts import *
from funcnn.layers.inspection import *
from funcnn.layers.linear import *
from funcnn.layers.lora import *
from funcnn.layers.lora_off import *
from funcnn.layers.loss import *
from funcnn.layers.loss_margin import *
from funcnn.layers.norm import *
from funcnn.layers.padding import *
from funcnn.layers.parametrizations import *
from funcnn.layers.patches import *
from funcnn.layers.pooling import *
from funcnn.layers.recurrent import *
from funcnn.layers.resize import *
from funcnn.layers.scan import *
from funcnn.layers.shape import *
from funcnn.layers.transformer import *
from funcnn.layers.vectors import *
