"""Every stated limit, by the name under which clients see it."""

from mixwell.codec import MAX_AXES
from mixwell_kernels.importance import estimate
from mixwell_kernels.mixture.limits import LIMITS as GMM_LIMITS
from mixwell_kernels.variational import draws as latent_draws
from mixwell_kernels.variational import weights as vae_weights

MAX_MESSAGE_BYTES = 64 << 20
MAX_TENSOR_BYTES = 1 << 38
MAX_RESOURCES = 100_000
MAX_JOB_ENTRIES = 1 << 18

LIMITS = {
    "message_bytes": MAX_MESSAGE_BYTES,
    "tensor_bytes": MAX_TENSOR_BYTES,
    "tensor_axes": MAX_AXES,
    "resources": MAX_RESOURCES,
    "job_entries": MAX_JOB_ENTRIES,
    **GMM_LIMITS,
    "importance_samples": estimate.MAX_SAMPLES,
    "importance_dim": estimate.MAX_DIM,
    "importance_components": estimate.MAX_COMPONENTS,
    "importance_matrix_entries": estimate.MAX_MATRIX_ENTRIES,
    "reparameterize_rows": latent_draws.MAX_ROWS,
    "reparameterize_components": latent_draws.MAX_COMPONENTS,
    "reparameterize_dim": latent_draws.MAX_DIM,
    "vae_width": vae_weights.MAX_WIDTH,
    "vae_parameters": vae_weights.MAX_PARAMETERS,
}
