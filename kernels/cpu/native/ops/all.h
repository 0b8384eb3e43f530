// The kernels' one source. Each instruction set includes it inside its own namespace, after
// defining kLanes, kRegisters, kAccumulators, the vectors Vec, Ints and Shorts, and these:
//   fma, load_halves, store_halves
//   widen: a Shorts from as many signed bytes
//   add_pair_products: to each 32-bit sum, the two products of its lane's 16-bit halves
//   widen_bytes: an Ints from as many unsigned bytes
//   add_byte_products: to each 16-bit sum, the two products of its signed and unsigned bytes
//   look_up: each byte, which is under 16, in a table

// clang-format off
#include "vectors.h"
#include "tile.h"
#include "panels.h"
#include "nibble_panels.h"
#include "stacks.h"
#include "packing.h"
#include "rows.h"
#include "nibble_products.h"
#include "products.h"
#include "strips.h"
#include "nibble_strips.h"
#include "rounding.h"
#include "matmul.h"
#include "norm.h"
#include "rotary.h"
#include "attention.h"
#include "latent.h"
#include "routing.h"
#include "experts.h"
#include "picks.h"
#include "sampling.h"
#include "recurrence.h"
#include "probes.h"
// clang-format on

// `With` is a Products.
template <class With>
constexpr Kernels kKernelsWith = {packed_size,
                                  pack,
                                  round_to_int4,
                                  embed,
                                  rms_norm,
                                  linear<With>,
                                  rotation,
                                  attention,
                                  route<With>,
                                  experts<With>,
                                  add_expert_sums,
                                  argmax,
                                  adjust,
                                  sample,
                                  processed_logits,
                                  logprobs,
                                  norm_heads,
                                  gate,
                                  recur,
                                  probe_read,
                                  probe_multiply<With>,
                                  linear_heads<With>,
                                  latent_attention,
                                  soft_cap};

const Kernels kKernels = kKernelsWith<Products<>>;
