// Every layout of weights. layout.h says what one must provide.

// clang-format off
#include "layout.h"
#include "stepped.h"
#include "nibbles.h"

#include "bf16.h"
#include "bf12.h"
#include "fp16.h"
#include "int8.h"
#include "fp8.h"
#include "int4.h"
#include "fp4.h"
// clang-format on

using Layouts = LayoutList<Bf16, Fp16, Int8, Fp8, Int4, Mxfp4, Nvfp4, Bf12>;
