"""All that a launch plan is known to treat as TileLang's launchers do. Anything else goes through the launcher.

A name belongs here if only the passes, the code generator or the compile callback read it: a plan runs those too.
"""

import re
from collections.abc import Iterable

from harness.core.errors import NoPlanError


def _one_of(words: str) -> str:
    return "|".join(words.split())


_PASS_CONFIGS_OF_TILELANG = _one_of("""
    Simplify config_index_bitwidth cpu_parallel cpu_parallel_min_trip cuda_compiler device_compile_flags
    disable_buffer_init_check disable_data_race_check disable_loop_unswitching disable_out_of_bound_warning
    disable_prelower_semantic_check disable_safe_memory_legalize disable_shared_memory_reuse disable_shuffle_elect
    disable_thread_storage_sync disable_tma_lower disable_vectorize_256 disable_warp_specialized disable_wgmma
    emit_line_directives enable_aggressive_shared_memory_merge enable_async_copy enable_auto_schedule
    enable_auto_warp_specialization enable_fast_math enable_fp32x2_reduction enable_lower_ldgstg
    enable_lower_ldgstg_predicated force_let_inline if_stmt_binding_inline_replayable_binds layout_cost_model
    loop_unswitching_allow_non_trivial_else ptxas_register_usage_level reducer_force_baseline
    storage_rewrite_detect_inplace

    ast_print_enable debug_merge_shared_memory_allocations dump_ir_path enable_dump_ir enable_ptxas_verbose_output
    enable_reducer_plan_verbose enable_vectorize_planner_verbose layout_visualization_enable
    layout_visualization_formats pass_profile pass_profile_threshold_ms
""")
_PASS_CONFIGS_OF_TVM = _one_of("""
    Simplify disable_cse_tir disable_storage_rewrite disable_vectorize enable_equiv_terms_in_cse_tir merge_static_smem
    noalias use_async_copy
""")
PASS_CONFIGS = rf"tl\.({_PASS_CONFIGS_OF_TILELANG})|tirx?\.({_PASS_CONFIGS_OF_TVM})|arith\.z3_rlimit"

# Environment variables, after TILELANG_, TL_ or TVM_.
SETTINGS = _one_of(r"""
    CUTLASS_PATH COMPOSABLE_KERNEL_PATH IMPORT_PYTHON_PATH LIBRARY_PATH TEMPLATE_PATH HOME
    DEFAULT_TARGET TARGET EXECUTION_BACKEND EMIT_LINE_DIRECTIVES ENABLE_DATA_RACE_CHECK ENABLE_IR_SPAN LAYOUT_COST_MODEL
    AUTO_TUNING_\w+ CACHE_DIR CLEANUP_TEMP_FILES CLEAR_CACHE COMPILE_TIMEOUT_SECONDS DISABLE_CACHE FFI_CACHE_DIR
    KERNEL_CACHE_USE_LIB_STAMP TMP_DIR
    BACKTRACE JIT_DIAGNOSTICS LOG_DEBUG LOWER_TRACE\w* PASS_DIFF\w* PASS_PROFILE\w* PRINT_ON_COMPILATION TRACEBACK_LIMIT
    VERBOSE
""")

# Of the lowered host function and of its kernels.
ATTRIBUTES = _one_of(r"""
    calling_conv dyn_shared_memory_buf global_symbol target thread_extent tma_descriptor_args tl_tiled_ws_applied
    cluster_dims use_cooperative_groups has_cuda_pdl_(sync|trigger)
    tilelang_(callee_allocated_outputs|compile_flags|out_idx|pass_configs)
    tirx?\.(is_entry_func|is_global_func|kernel_launch_params|noalias)
    tl\.(cpu_had_atomics|has_tma|local_var_init|min_blocks_per_sm)
    tl\.(non_restrict_params|readonly_param_indices|smem_alignment_map)
""")

# Attribute statements of the host code, which only inform the passes.
HINTS = r"tl\.assume\w*|storage_alignment|device_id|device_type"
# What the host code calls around its launches, to check arguments and to return outputs.
BOOKKEEPING = r"__tvm_set_device|__tvm_error_\w+|tvm_struct_set|tvm_throw_last_error|ret|TVMFFI\w+"

PATCHES = (
    r"tilelang\.(analysis|engine\.(phase|semantic_check)|intrinsics|language|layout|math|tileop|transform|utils"
    r"|backend\.pass_pipeline|(cpu|cuda)\.(_ffi_api|intrinsics|language|op|pipeline|transform))\."
    r"|tvm\.(arith|ir|s_tir|script|tirx?)\."
    r"|tvm\.registered\.(tl\.|tirx?\.|tilelang_callback_(cuda|cutedsl)_postproc)"
)


def check(what: str, names: Iterable[object], known: str) -> None:
    for name in map(str, names):
        if not re.fullmatch(known, name):
            raise NoPlanError(f"it has the {what} {name}")
