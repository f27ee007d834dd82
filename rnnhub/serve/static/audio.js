// The speech widget. A file is transcribed over server-sent events, and the microphone over a WebSocket.

import { getModelUrl, streamEvents } from "./api.js";
import { html, renderCaption, renderError, renderNote, setChildren } from "./dom.js";

const SAMPLE_RATE = 16000;

export function createTranscriptWidget(widget) {
  const output = html(
    "div.output",
    { "aria-live": "polite" },
    renderNote("The transcript appears here as it is heard."),
  );
  const player = html("audio", { controls: "", hidden: true });
  const fileInput = html("input", {
    type: "file",
    accept: "audio/*",
    onchange: () => startTranscription(transcribeFile),
  });
  const recordButton = html(
    "button.record",
    { onclick: () => (stopActiveRecording ? stopActiveRecording() : startTranscription(transcribeMicrophone)) },
    "Record",
  );
  let controller, stopActiveRecording;
  widget.signal.addEventListener("abort", () => controller?.abort());

  async function startTranscription(transcribe) {
    controller?.abort();
    const { signal } = (controller = new AbortController());
    const showOutput = (content) => signal.aborted || setChildren(output, content);
    output.ariaBusy = "true";
    await transcribe(showOutput, signal).catch((error) => showOutput(renderError(error)));
    if (!signal.aborted) output.ariaBusy = "false";
  }

  async function transcribeFile(showOutput, signal) {
    const [audioFile] = fileInput.files;
    fileInput.value = ""; // so that the same file can be selected again
    showOutput(renderNote("Listening…"));
    player.src = URL.createObjectURL(audioFile);
    player.hidden = false;
    signal.addEventListener("abort", () => {
      URL.revokeObjectURL(player.src);
      player.pause();
      player.hidden = true;
    });
    const inputs = await encodeBase64(await encodeWav(audioFile));
    for await (const event of streamEvents(widget.name, inputs, {}, signal)) showOutput(renderTranscript(event));
  }

  async function transcribeMicrophone(showOutput, signal) {
    const stopController = new AbortController();
    const stopRecording = (stopActiveRecording = () => stopController.abort());
    const timer = setTimeout(stopRecording, 1000 * (widget.seconds - 1));
    setChildren(recordButton, "Stop").ariaPressed = "true";
    signal.addEventListener("abort", stopRecording);
    stopController.signal.addEventListener("abort", () => {
      clearTimeout(timer);
      stopActiveRecording = undefined;
      setChildren(recordButton, "Record").ariaPressed = "false";
    });
    const onLevel = (level) => recordButton.style.setProperty("--level", level);
    const onEvent = (event) => showOutput(renderTranscript(event));
    await streamMicrophone(widget.name, onEvent, onLevel, stopController.signal).finally(stopRecording);
  }

  return [
    html("div.heading", renderCaption(`Speak, or open a recording of up to ${widget.seconds} seconds`)),
    html("div.controls", recordButton, html("label.button", fileInput, "Open a recording"), player),
    output,
  ];
}

function renderTranscript({ text, final }) {
  return text
    ? html(final ? "p.prose" : "p.prose.partial", text)
    : renderNote(final ? "No words were heard." : "Listening…");
}

/** Streams microphone audio until `stopSignal` aborts, and resolves after the final transcript. */
async function streamMicrophone(name, onEvent, onLevel, stopSignal) {
  if (!navigator.mediaDevices) throw new Error("Browsers offer the microphone only on localhost or over HTTPS.");
  const media = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(`The microphone cannot be used: ${error.message}`);
  });
  const context = new AudioContext();
  const stopTracks = () => media.getTracks().forEach((track) => track.stop());
  stopSignal.addEventListener("abort", stopTracks);
  try {
    await context.audioWorklet.addModule(new URL("recorder.js", import.meta.url));
    const recorder = new AudioWorkletNode(context, "recorder", { numberOfOutputs: 0 });
    const socket = new WebSocket(getModelUrl(name).href.replace(/^http/, "ws"));
    const finishStream = () => {
      recorder.port.onmessage = null;
      socket.send("end");
    };
    socket.onopen = () => {
      socket.send(JSON.stringify({ parameters: { sampling_rate: context.sampleRate } }));
      if (stopSignal.aborted) return finishStream();
      stopSignal.addEventListener("abort", finishStream);
      context.createMediaStreamSource(media).connect(recorder);
      recorder.port.onmessage = ({ data }) => {
        socket.send(toInt16(data));
        onLevel(Math.max(...data));
      };
    };
    await new Promise((resolve, reject) => {
      socket.onclose = () => reject(new Error("The connection to the server was lost."));
      socket.onmessage = ({ data }) => {
        const event = JSON.parse(data);
        if (event.error) return reject(new Error(event.error));
        onEvent(event);
        if (event.final) resolve();
      };
    });
  } finally {
    stopTracks();
    context.close();
  }
}

const toInt16 = (samples) => Int16Array.from(samples, (sample) => 32767 * Math.max(-1, Math.min(1, sample)));

/** Encodes `file` as 16 kHz mono WAV, which is small. Browsers decode formats that the server cannot, such as M4A. */
async function encodeWav(file) {
  const buffer = await new OfflineAudioContext(1, 1, SAMPLE_RATE)
    .decodeAudioData(await file.arrayBuffer())
    .catch(() => {
      throw new Error(`${file.name} is not audio that this browser can read.`);
    });
  const channels = Array.from({ length: buffer.numberOfChannels }, (_, index) => buffer.getChannelData(index));
  const averageChannels = (_, time) => channels.reduce((sum, channel) => sum + channel[time], 0) / channels.length;
  const samples = toInt16(channels[0].map(averageChannels));
  const [size, uint32, uint16] = [samples.byteLength, (...n) => Uint32Array.of(...n), (...n) => Uint16Array.of(...n)];
  // PCM, one channel, 16 bits
  const format = [uint32(16), uint16(1, 1), uint32(SAMPLE_RATE, 2 * SAMPLE_RATE), uint16(2, 16)];
  return new Blob(["RIFF", uint32(36 + size), "WAVEfmt ", ...format, "data", uint32(size), samples]);
}

function encodeBase64(blob) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",")[1]);
    reader.readAsDataURL(blob);
  });
}
