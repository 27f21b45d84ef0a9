nodes:
  - {name: head, cpus: 2}
  - {name: worker, cpus: 2}
