# accelerate launch --config_file accelerate_config.yaml [--num_processes N] train.py
# One file for a CPU, one GPU or many. MULTI_GPU only selects the launcher that can start several
# processes; train.py finds out for itself whether there is a GPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 1
num_machines: 1
main_process_port: 0 # any free port
mixed_precision: "no"
