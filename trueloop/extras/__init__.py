"""What few runs need, a file each. train.py calls on them where a setting or the task asks for one."""
