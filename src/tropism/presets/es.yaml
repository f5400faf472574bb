# A core keeps a cue more reliably when its drive is bounded. If it saturates, every member acts alike, and only
# the decay can bring it back.
- when: {algo: es, recurrent: true}
  set: {activation: tanh, weight_decay: 0.1}
