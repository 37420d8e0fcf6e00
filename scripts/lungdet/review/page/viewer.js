// Three planes that follow one crosshair, the earlier visit beside them, and what the mouse does there.

import { getJson } from "./server.js";
import { PLANES, Viewport } from "./viewport.js";
import { Volume } from "./volume.js";

const WINDOWS = [
  { name: "Lung", level: -600, width: 1500 },
  { name: "Soft tissue", level: 40, width: 400 },
];
const SLAB_MM = 10;
const MOST_ZOOM = 16;
const NOTCH = 50; // a wheel's notch reports more than this, and a touchpad many smaller steps
const element = (id) => document.getElementById(id);

export class Viewer {
  window = WINDOWS[0];
  slab = 0;
  outlines = true;
  planes = [...PLANES];
  zoom = 1;
  marks = [];
  selected = null;
  scrolled = 0;

  // `onClick` gets the point, its plane and the event.
  constructor(onClick, onError) {
    Object.assign(this, { onClick, onError });
    this.views = ["large", "second", "third"].map((id) => new Viewport(element(id), onError));
    this.earlierView = new Viewport(element("earlier"), onError);
    for (const view of [...this.views, this.earlierView]) this.listen(view);
  }

  // Resolves to false if another scan has been opened meanwhile.
  async open(scan, point) {
    const opening = (this.opening = {});
    this.volume = this.earlier = null;
    this.update();
    element("views").classList.toggle("paired", scan.earlier !== null);
    const volume = await Volume.open(scan.index);
    if (opening !== this.opening) return false;
    Object.assign(this, { volume, zoom: 1, centre: volume.centre, title: "" });
    this.moveTo(point ?? volume.centre);
    this.refreshOutlines();
    return true;
  }

  async openEarlier(scan, marks, titles) {
    const { opening } = this;
    const volume = await Volume.open(scan);
    if (opening !== this.opening) return;
    this.earlier = { volume, marks, title: titles[0] };
    this.title = titles[1];
    this.update();
    await volume.loadOutlines();
    this.update();
  }

  refreshOutlines() {
    this.volume?.loadOutlines().then(() => this.update(), this.onError);
  }

  moveTo(point, { recentre = false } = {}) {
    if (!this.volume) return;
    this.point = this.volume.clamped(point);
    this.update();
    if (this.zoom === 1) return;
    for (const view of this.views.filter((one) => recentre || !one.isVisible(this.point))) {
      for (const axis of [view.scene.plane.u, view.scene.plane.v]) this.centre[axis] = this.point[axis];
    }
    this.update();
  }

  scroll(steps, { axis } = this.planes[0]) {
    const { volume, point } = this;
    if (volume) this.moveTo(point.with(axis, volume.place(axis, volume.index(axis, point) + steps)));
  }

  // The point `around` stays where it is on the screen.
  zoomBy(factor, around = this.point) {
    if (!this.volume) return;
    const zoom = Math.min(Math.max(this.zoom * factor, 1), MOST_ZOOM);
    const centre = this.centre.map((mm, axis) => around[axis] + ((mm - around[axis]) * this.zoom) / zoom);
    this.set({ zoom, centre: zoom === 1 ? this.volume.centre : centre });
  }

  nextWindow() {
    this.set({ window: WINDOWS[(WINDOWS.indexOf(this.window) + 1) % WINDOWS.length] });
  }

  nextPlane() {
    this.set({ planes: [...this.planes.slice(1), this.planes[0]] });
  }

  toggleSlab() {
    this.set({ slab: this.slab ? 0 : SLAB_MM });
  }

  set(changes) {
    Object.assign(this, changes);
    this.update();
  }

  update() {
    const { volume, point, centre, zoom, window, slab, outlines, marks, selected, title } = this;
    const scene = volume && { volume, point, centre, zoom, window, slab, outlines, marks, selected };
    this.views.forEach((view, at) => view.show(scene && { ...scene, plane: this.planes[at], title: !at && title }));
    if (!this.earlier) return this.earlierView.show(null);
    this.followInEarlier();
    const { from, to } = this.earlier;
    if (!to) return;
    // It gets the later scan's scale, and its crosshair the same place on the screen.
    const shifted = centre.map((mm, axis) => mm + to[axis] - from[axis]);
    const own = { ...this.earlier, point: to, centre: shifted, fitted: volume, selected: null };
    this.earlierView.show({ ...scene, ...own, plane: this.planes[0] });
  }

  async followInEarlier() {
    const { earlier, point } = this;
    if (earlier.isAsking || earlier.from === point) return;
    earlier.isAsking = true;
    const query = new URLSearchParams({ x: point[0], y: point[1], z: point[2] });
    const to = await getJson(`scans/${this.volume.scan}/earlier?${query}`).catch(this.onError);
    Object.assign(earlier, { isAsking: false, from: point, to });
    this.update();
  }

  listen(view) {
    const { canvas } = view;
    const isEarlier = view === this.earlierView;
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.onwheel = (event) => {
      event.preventDefault();
      if (!view.scene) return;
      const delta = event.deltaMode ? Math.sign(event.deltaY) * NOTCH : Math.min(Math.max(event.deltaY, -NOTCH), NOTCH);
      if (event.ctrlKey) return this.zoomBy(1.25 ** (-delta / NOTCH), view.shown && !isEarlier ? view.toPoint(event) : undefined);
      this.scrolled += delta / NOTCH;
      const steps = Math.trunc(this.scrolled);
      this.scrolled -= steps;
      this.scroll(-steps, view.scene.plane);
    };
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      if (view.shown && event.button === 0 && !isEarlier) this.onClick(view.toPoint(event), view.scene.plane, event);
    };
    canvas.onpointermove = (event) => {
      this.hovered = { view, event };
      if (!view.shown) return;
      if (event.buttons > 1) this.pan(view, event);
      if (event.buttons === 1 && !isEarlier && !event.shiftKey) this.moveTo(view.toPoint(event));
      this.readOut();
    };
    canvas.onpointerleave = () => {
      this.hovered = null;
      this.readOut();
    };
    view.onDrawn = () => this.readOut();
  }

  pan({ scene: { plane }, scale }, event) {
    this.centre[plane.u] -= event.movementX / scale;
    this.centre[plane.v] -= (event.movementY / scale) * plane.down;
    this.update();
  }

  readOut() {
    const { view, event } = this.hovered ?? {};
    const parts = [`${this.window.name} window, L ${this.window.level} W ${this.window.width}`];
    if (view?.scene && view.shown) {
      const point = view.toPoint(event);
      const place = point.map((mm) => mm.toFixed(1)).join(", ");
      parts.push(`Slice ${view.scene.volume.sliceNumber(point)}`, `LPS ${place}`, `${view.huAt(point) ?? "–"} HU`);
    }
    element("pointer").textContent = parts.join("  ·  ");
  }
}
