// From records to the form in which sweeps read them.
#pragma once
#include "mixture/estimate.cuh"

namespace mixture {

// Writes a component's share of the panels that tile_densities.cuh describes. Padding stays zero.
template <class Args>
MW_INLINE void pack(const Args& a, i64 fit, int k, const Component<double>& now, double peak_offset) {
  const int dim = now.dim, block = int(a.block), group = int(a.group), blocks = (dim + block - 1) / block;
  const double *mean = now.mean(), *centre = now.centre(), *whitener = now.whitener();
  const real peak = real(now.peak() - peak_offset);
  real* panels = a.panels + fit * a.panel_stride;
  if (a.type >= DIAG) {
    panels += k / group * blocks * a.panel_size + k % group;
    FOR_TEAM(j, dim) {
      real* column = panels + j / block * a.panel_size + j % block * 3 * group;
      column[0] = real(centre[j]);
      column[group] = real(whitener[j]);
      column[2 * group] = real(whitener[j] * (centre[j] - mean[j]));
    }
    if (Team::lane() == 0) panels[(blocks - 1) * a.panel_size + 3 * group * block] = peak;
    return;
  }
  panels += k * (blocks * (blocks + 1) / 2) * a.panel_size;
  auto panel = [&](int down, int across) { return panels + (down * (down + 1) / 2 + across) * a.panel_size; };
  FOR_TEAM(entry, dim * dim) {
    int i = entry / dim, j = entry % dim;
    if (j <= i) panel(i / block, j / block)[j % block * block + i % block] = real(whitener[entry]);
  }
  FOR_TEAM(i, dim) {
    double bias = 0;
    for (int j = 0; j <= i; ++j) bias += whitener[i * dim + j] * (centre[j] - mean[j]);
    panel(i / block, 0)[block * block + block + i % block] = real(bias);
    for (int down = i / block; down < blocks; ++down)
      panel(down, i / block)[block * block + i % block] = real(centre[i]);
  }
  if (Team::lane() == 0) panel(blocks - 1, blocks - 1)[block * block + 2 * block] = peak;
}

}  // namespace mixture
