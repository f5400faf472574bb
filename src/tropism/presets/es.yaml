# A core keeps a cue more reliably when its drive is bounded.
- when: {algo: es, recurrent: true}
  set: {activation: tanh}
