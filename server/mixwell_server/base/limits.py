"""Every stated limit, by the name under which clients see it."""

from mixwell.wire.codec import MAX_AXES
from mixwell_kernels.compiler import limits as compiler
from mixwell_kernels.importance import estimate
from mixwell_kernels.importance.tally import MAX_RESAMPLED
from mixwell_kernels.mcmc import chains
from mixwell_kernels.mcmc.samplers import hmc, nuts, smc
from mixwell_kernels.mixture.limits import LIMITS as GMM_LIMITS
from mixwell_kernels.runtime.child import COMPILE_SECONDS
from mixwell_kernels.vae import draws as latent_draws
from mixwell_kernels.vae import likelihood as vae_likelihood
from mixwell_kernels.vae import training as vae_training
from mixwell_kernels.vae import weights as vae_weights
from mixwell_kernels.vi import options as vi_options
from mixwell_server.base.settings import MAX_UNFINISHED_JOBS

MAX_MESSAGE_BYTES = 64 << 20
MAX_TENSOR_BYTES = 1 << 38
MAX_RESOURCES = 100_000
MAX_OPEN_CALLS = 512
MAX_OWNER_CALLS = 256
MAX_WAITING_CALLS = 128  # for each owner
UPLOAD_STALL_SECONDS = 60
MAX_JOB_ENTRIES = 1 << 18

LIMITS = {
    "message_bytes": MAX_MESSAGE_BYTES,
    "tensor_bytes": MAX_TENSOR_BYTES,
    "tensor_axes": MAX_AXES,
    "resources": MAX_RESOURCES,
    "open_calls": MAX_OPEN_CALLS,
    "owner_open_calls": MAX_OWNER_CALLS,
    "upload_stall_seconds": UPLOAD_STALL_SECONDS,
    "unfinished_jobs": MAX_UNFINISHED_JOBS,
    "waiting_calls": MAX_WAITING_CALLS,
    "job_entries": MAX_JOB_ENTRIES,
    "chains": chains.MAX_CHAINS,
    "chain_iterations": chains.MAX_ITERATIONS,
    "hmc_num_steps": hmc.MAX_STEPS,
    "nuts_max_depth": nuts.MAX_DEPTH,
    "smc_particles": smc.MAX_PARTICLES,
    "smc_moves": smc.MAX_MOVES,
    "model_dim": compiler.MAX_DIM,
    "graph_nodes": compiler.MAX_NODES,
    "graph_node_axes": compiler.MAX_AXES,
    "graph_node_elements": compiler.MAX_NODE_ELEMENTS,
    "graph_work_elements": compiler.MAX_WORK,
    "graph_folded_elements": compiler.MAX_FOLDED_ELEMENTS,
    "scan_carries": compiler.MAX_CARRIES,
    "scan_nesting": compiler.MAX_NESTING,
    "scan_serial_operations": compiler.MAX_SERIAL_NODES,
    "ode_states": compiler.MAX_ODE_STATES,
    "ode_stiff_states": compiler.MAX_STIFF_STATES,
    "ode_parameters": compiler.MAX_ODE_PARAMETERS,
    "ode_operations": compiler.MAX_ODE_OPERATIONS,
    "ode_unrolled_operations": compiler.MAX_ODE_UNROLLED,
    "ode_steps": compiler.MAX_ODE_STEPS,
    "graph_scalar_operations": compiler.MAX_EXPRESSIONS,
    "graph_statements": compiler.MAX_STATEMENTS,
    "prepare_seconds": compiler.PREPARE_SECONDS,
    "compile_seconds": int(COMPILE_SECONDS),
    **GMM_LIMITS,
    "importance_samples": estimate.MAX_SAMPLES,
    "importance_dim": estimate.MAX_DIM,
    "importance_components": estimate.MAX_COMPONENTS,
    "importance_matrix_entries": estimate.MAX_MATRIX_ENTRIES,
    "importance_resample": MAX_RESAMPLED,
    "vi_components": vi_options.MAX_COMPONENTS,
    "vi_full_covariance_dim": vi_options.MAX_FULL_DIM,
    "vi_draw_elements": vi_options.MAX_ELEMENTS,
    "vi_steps": vi_options.MAX_STEPS,
    "reparameterize_rows": latent_draws.MAX_ROWS,
    "reparameterize_components": latent_draws.MAX_COMPONENTS,
    "reparameterize_dim": latent_draws.MAX_DIM,
    "vae_width": vae_weights.MAX_WIDTH,
    "vae_parameters": vae_weights.MAX_PARAMETERS,
    "vae_batch_size": vae_training.MAX_BATCH_SIZE,
    "vae_epochs": vae_training.MAX_EPOCHS,
    "vae_likelihood_draws": vae_likelihood.MAX_DRAWS,
}
