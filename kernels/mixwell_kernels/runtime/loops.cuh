// Loop headers that the kernels share.
#pragma once

// A loop of constant length, unrolled on the GPU so that the arrays it indexes stay in registers.
#define FOR_UNROLLED(i, n) MW_UNROLL for (int i = 0; i < (n); ++i)
// A loop whose iterations the members of the program's `Team` take in turn.
#define FOR_TEAM(i, n) for (int i = Team::lane(); i < (n); i += Team::size)
