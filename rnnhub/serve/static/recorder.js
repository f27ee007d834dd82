// An audio worklet that posts the first channel's samples to the page every 100 ms.

class Recorder extends AudioWorkletProcessor {
  samples = [];

  process([[channel = []]]) {
    this.samples.push(...channel);
    if (this.samples.length >= sampleRate / 10) this.port.postMessage(Float32Array.from(this.samples.splice(0)));
    return true;
  }
}

registerProcessor("recorder", Recorder);
