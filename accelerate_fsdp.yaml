# accelerate launch --config_file accelerate_fsdp.yaml --num_processes N train.py
# The same as --parallel fsdp, for those who keep the layout in the launch file. It shards on a CPU too.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
num_machines: 1
main_process_port: 0 # any free port
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
