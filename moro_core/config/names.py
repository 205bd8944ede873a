"""What other tools call moro's settings, and what to do in moro for those of theirs that it lacks.

Both `moro init --from` and the suggestions for an unknown key read these tables.
"""

import re

# transformers' TrainingArguments, as far as Axolotl takes them too.
_COMMON = {
    "seed": "project.seed",
    "trust_remote_code": "model.trust_remote_code",
    "lora_alpha": "adapter.alpha",
    "lora_dropout": "adapter.dropout",
    "output_dir": "training.output_dir",
    "gradient_accumulation_steps": "training.gradient_accumulation_steps",
    "learning_rate": "training.learning_rate",
    "warmup_ratio": "training.warmup_ratio",
    "warmup_steps": "training.warmup_steps",
    "weight_decay": "training.weight_decay",
    "max_grad_norm": "training.max_grad_norm",
    "bf16": "training.precision",
    "fp16": "training.precision",
    "gradient_checkpointing": "training.gradient_checkpointing",
    "max_steps": "training.max_steps",
    "logging_steps": "training.logging_steps",
    "save_steps": "training.save_steps",
    "eval_steps": "training.eval_steps",
    "save_total_limit": "training.keep_checkpoints",
}
AXOLOTL = _COMMON | {
    "base_model": "model.name",
    "revision_of_model": "model.revision",
    "model_revision": "model.revision",
    "load_in_4bit": "model.quantization",
    "load_in_8bit": "model.quantization",
    "chat_template_jinja": "model.chat_template",
    "tokens": "model.special_tokens",
    "datasets": "dataset.source",
    "test_datasets": "dataset.validation_source",
    "val_set_size": "dataset.validation_ratio",
    "sequence_len": "dataset.max_seq_length",
    "dataset_exact_deduplication": "dataset.deduplicate",
    "default_system_message": "dataset.system_prompt",
    "train_on_inputs": "dataset.train_on_prompt",
    "adapter": "adapter.type",
    "lora_r": "adapter.r",
    "lora_target_modules": "adapter.target_modules",
    "lora_target_linear": "adapter.target_modules",
    "lora_modules_to_save": "adapter.modules_to_save",
    "lora_model_dir": "adapter.start_from",
    "peft_use_dora": "adapter.use_dora",
    "peft_use_rslora": "adapter.use_rslora",
    "micro_batch_size": "training.batch_size",
    "num_epochs": "training.epochs",
    "lr_scheduler": "training.lr_scheduler",
    "optimizer": "training.optimizer",
    "bfloat16": "training.precision",
    "float16": "training.precision",
    "early_stopping_patience": "training.early_stopping_patience",
    "use_tensorboard": "training.report_to",
    "use_wandb": "training.report_to",
    "use_mlflow": "training.report_to",
    "eval_max_new_tokens": "evaluation.max_new_tokens",
}
LLAMA_FACTORY = _COMMON | {
    "run_name": "project.name",
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "quantization_bit": "model.quantization",
    "add_tokens": "model.special_tokens",
    "add_special_tokens": "model.special_tokens",
    "new_special_tokens": "model.special_tokens",
    "dataset": "dataset.source",
    "eval_dataset": "dataset.validation_source",
    "val_size": "dataset.validation_ratio",
    "cutoff_len": "dataset.max_seq_length",
    "max_samples": "dataset.max_samples",
    "default_system": "dataset.system_prompt",
    "train_on_prompt": "dataset.train_on_prompt",
    "finetuning_type": "adapter.type",
    "lora_rank": "adapter.r",
    "lora_target": "adapter.target_modules",
    "additional_target": "adapter.modules_to_save",
    "adapter_name_or_path": "adapter.start_from",
    "use_dora": "adapter.use_dora",
    "use_rslora": "adapter.use_rslora",
    "per_device_train_batch_size": "training.batch_size",
    "num_train_epochs": "training.epochs",
    "lr_scheduler_type": "training.lr_scheduler",
    "optim": "training.optimizer",
    "pure_bf16": "training.precision",
    "full_determinism": "training.deterministic",
    "early_stopping_steps": "training.early_stopping_patience",
    "report_to": "training.report_to",
}
# The names of transformers, TRL and peft that are not above, and what people write from memory.
_OTHERS = {
    "project.seed": "random_seed",
    "training.objective": "rl stage",
    "training.beta": "rl_beta dpo_beta pref_beta",
    "model.name": "model model_name model_id model_path base_model_name_or_path pretrained_model_name_or_path",
    "model.chat_template": "chat_template_path",
    "model.special_tokens": "additional_special_tokens",
    "dataset.source": "data data_path data_file data_files data_dir dataset_name dataset_path train_file "
    "train_dataset train_data train_source",
    "dataset.subset": "dataset_config dataset_config_name",
    "dataset.split": "dataset_train_split train_split",
    "dataset.columns.text": "dataset_text_field text_column",
    "dataset.columns.messages": "field_messages",
    "dataset.columns.prompt": "field_instruction",
    "dataset.columns.input": "field_input",
    "dataset.columns.completion": "field_output",
    "dataset.max_seq_length": "max_length max_len max_seq_len seq_length seq_len sequence_length max_sequence_length",
    "dataset.validation_source": "eval_source val_source valid_source validation_file validation_data "
    "validation_dataset eval_file eval_data val_file val_data val_dataset",
    "dataset.validation_ratio": "eval_ratio val_ratio validation_size",
    "dataset.deduplicate": "dedup dedupe",
    "dataset.max_samples": "max_train_samples",
    "dataset.system_prompt": "system_message",
    "adapter.type": "use_lora use_peft peft_type",
    "adapter.r": "rank",
    "training.device": "use_cpu no_cuda",
    "training.batch_size": "train_batch_size",
    "training.gradient_accumulation_steps": "gradient_accumulation accumulation_steps grad_accumulation_steps "
    "grad_accum_steps grad_accum",
    "training.learning_rate": "lr",
    "training.lr_scheduler": "scheduler",
    "training.warmup_ratio": "warmup_rate",
    "training.warmup_steps": "num_warmup_steps",
    "training.max_grad_norm": "grad_clip gradient_clipping",
    "training.precision": "mixed_precision",
    "training.gradient_checkpointing": "activation_checkpointing",
    "training.epochs": "n_epochs max_epochs",
    "training.logging_steps": "log_steps",
    "training.eval_steps": "validation_steps",
    "memory.vram_gb": "vram gpu_memory_limit",
    "memory.safety_margin_mb": "safety_margin vram_safety_margin",
    "healing.enabled": "auto_heal",
}
SETTING_OF = AXOLOTL | LLAMA_FACTORY | {name: key for key, names in _OTHERS.items() for name in names.split()}

_LONGEST_NAME = 80
# For names without a counterpart: the reason, or the moro way. `*` stands for any text, and the first match counts.
_INSTEAD = {
    "moro sizes the batches of a validation itself": "*eval_batch_size eval_accumulation_steps",
    "moro's schedules take no options": "lr_scheduler_kwargs min_lr min_learning_rate cosine_* lr_div_factor "
    "lr_quadratic_warmup",
    "moro's AdamW takes no options but the learning rate and the weight decay": "adam_* optim_args",
    "moro has one learning rate for all weights": "loraplus_* embedding_lr* lr_groups",
    "moro packs rows by itself, but a batch counts rows and not packs: for as many tokens in a step, raise "
    "training.gradient_accumulation_steps": "sample_packing packing neat_packing",
    "moro packs and pads rows by itself": "*packing* pad_to_* padding_free group_by_length batch_flattening",
    "moro chooses its kernels itself (training.fast_paths)": "flash_att* *_attention attn_implementation *liger* "
    "lora_*_kernel *unsloth* cut_cross_entropy torch_compile* tf32",
    "moro splits a batch that does not fit, by itself": "auto_find_batch_size",
    "moro validates every training.eval_steps steps": "evals_per_epoch eval_strategy evaluation_strategy do_eval "
    "eval_on_start eval_delay",
    "moro saves every training.save_steps steps and training.save_minutes minutes": "saves_per_epoch save_strategy",
    "moro's checkpoints can always be resumed; `moro export` writes the model alone": "save_only_model "
    "save_safetensors",
    "moro keeps the model with the best validation loss in best/": "load_best_model_at_end metric_for_best_model "
    "greater_is_better",
    "moro resumes its own runs by itself; --resume-from-checkpoint chooses": "*resume_from_checkpoint* "
    "overwrite_output_dir",
    "moro watches the loss itself, and rolls back (healing.spike_factor)": "loss_watchdog_*",
    "for several GPUs, use `moro launch --nproc-per-node N`, and see cluster.sharding": "deepspeed fsdp* "
    "ddp_* local_rank",
    "moro prepares and caches the data by itself": "dataset_prepared_path dataset_processes dataset_num_proc "
    "overwrite_cache preprocessing_* dataloader_* tokenized_path streaming",
    "with training.report_to, W&B and MLflow take their options from the environment, such as WANDB_PROJECT": "wandb_* "
    "mlflow_*",
    "moro reports to the trackers that training.report_to takes": "comet_* use_comet *swanlab* trackio_*",
    "`moro-tui` draws the loss": "plot_loss",
    "log in with `hf auth login`": "*hub_token hf_use_auth_token",
    "`moro export` writes the model, and `hf upload` publishes it": "hub_* push_to_hub",
    "`moro export --merge` writes a merged model": "export_* merge_lora",
    "moro takes the model's class and its tokenizer from model.name": "model_type tokenizer_* base_model_config "
    "is_*_derived_model use_fast_tokenizer",
    "moro resizes the embeddings for model.special_tokens by itself": "resize_vocab resize_token_embeddings*",
    "moro learns the answers only, unless dataset.train_on_prompt is set": "completion_only_loss "
    "assistant_only_loss roles_to_train train_on_eos train_on_eot",
    "moro learns every answer of a conversation": "mask_history",
    "moro's quantization takes no options": "bnb_* quantization_* double_quantization",
    "moro's activation checkpointing takes no options": "*_checkpointing_kwargs",
    "moro trains either an adapter or all weights": "freeze_* unfrozen_parameters",
    "moro has plain DPO and KTO (training.objective), whose one option is training.beta": "pref_* dpo_* kto_* orpo_* "
    "simpo_* *desirable_weight",
    "the reference of a preference run is its model as the run began": "ref_model*",
    "it is for generating text, and not for training": "*max_new_tokens temperature top_p top_k do_sample",
    "dataset.weights says how often an epoch trains the rows of each source": "interleave_probs mix_strategy",
    "moro uses the model's own chat template; model.chat_template takes a template's file, or a model to borrow "
    "one from": "template",
}


def instead_of(name: str) -> str | None:
    """Return what moro does in place of another tool's setting that it lacks, if that is known."""
    for advice, patterns in _INSTEAD.items():
        if re.fullmatch(patterns.replace("*", ".*").replace(" ", "|"), name[:_LONGEST_NAME]):
            return advice
    return None
